from types import SimpleNamespace

import jax
import pytest
from helpers import normal, products

import jmp_rewrite as amp
from jmp_rewrite._compat.attention import KernelArgs
from jmp_rewrite._devices import Device
from jmp_rewrite._kernels.attention.backends import BACKENDS

ARCHITECTURES = {
    None: "5.2 6.0 6.1 gfx803 gfx900 gfx902 gfx909 gfx90c gfx1010 gfx1013",
    "float16": "7.0 7.2 7.5 gfx906 gfx908 gfx1011 gfx1012 gfx1030 gfx1036",
    "bfloat16": "8.0 8.9 9.0 9.0a 10.0 12.1 gfx90a gfx940 gfx942 gfx950 gfx1100 gfx1151 gfx1201"
    " 21.0 gfx960 gfx1300",  # Newer than the table.
}
CASES = [(name, dtype) for dtype, names in ARCHITECTURES.items() for name in names.split()]


def gpu(capability):
    return SimpleNamespace(platform="gpu", device_kind="A GPU", compute_capability=capability)


@pytest.mark.parametrize(("capability", "expected"), CASES)
def test_gpus(capability, expected):
    for suffix in ("", ":sramecc+:xnack-"):
        dtype = amp.preferred_dtype(gpu(capability + suffix))
        assert (None if dtype is None else dtype.name) == expected


def test_other_devices():
    assert amp.preferred_dtype(SimpleNamespace(platform="tpu")) == "bfloat16"
    assert amp.preferred_dtype(jax.devices("cpu")[0]) is None
    with jax.default_device("cpu"):
        assert amp.preferred_dtype() is None
    with pytest.raises(TypeError, match="Expected a device"):
        amp.preferred_dtype("gpu")


@pytest.mark.parametrize(
    ("capability", "expected"),
    [("7.5", "float16"), ("9.0", "bfloat16"), ("gfx908", "float16"), ("gfx942", "bfloat16")],
)
@pytest.mark.filterwarnings("ignore:autocast chose float16")
def test_auto_follows_the_device(monkeypatch, capability, expected):
    x = normal(0, 8, 8)
    with monkeypatch.context() as patch, jax.default_device(None):
        patch.setattr("jmp_rewrite._devices.get_default_device", lambda: gpu(capability))
        assert products(amp.autocast(lambda x: x @ x), x) == [expected]


@pytest.mark.parametrize(
    ("flags", "advice"), [("avx2 amx_bf16", "this CPU has"), ("avx2", "anyway")]
)
def test_a_cpu_is_left_as_written_with_advice_that_fits_it(monkeypatch, tmp_path, flags, advice):
    (info := tmp_path / "cpuinfo").write_text(f"flags : {flags}\n")
    monkeypatch.setattr("jmp_rewrite._devices._CPU_INFO", info)
    with pytest.warns(UserWarning, match=f"{advice}.*dtype='bfloat16'"):
        assert products(amp.autocast(lambda x: x @ x), normal(0, 8, 8)) == ["float32"]


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("H100", "bfloat16"),
        ("Tesla T4", "float16"),
        ("gfx942", "bfloat16"),
        ("TPU v5e", "bfloat16"),
        (SimpleNamespace(device_kind="NVIDIA Unheard Of", compute_capability="7.5"), "float16"),
    ],
)
@pytest.mark.filterwarnings("ignore:autocast chose float16")
def test_a_policy_plans_for_the_device_that_it_names(device, dtype):
    stored = amp.Policy.from_json(amp.Policy(device=device).to_json())
    assert products(amp.autocast(lambda x: x @ x, policy=stored), normal(0, 8, 8)) == [dtype]


@pytest.mark.parametrize(
    ("name", "gibibytes"),
    [
        ("NVIDIA A100-SXM4-40GB", 40),
        ("NVIDIA GH200 480GB", 95),
        ("NVIDIA GH200 144G HBM3e", 141),
        ("NVIDIA H100 NVL", 93),
        ("NVIDIA GB200", 185),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", 9),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", 37),
    ],
)
def test_memory_from_a_name(name, gibibytes):
    assert Device.named(name).memory_bytes // 2**30 == gibibytes


@pytest.mark.parametrize(("stats", "gibibytes"), [({"bytes_limit": 7 * 2**30}, 7), (None, 80)])
def test_a_device_at_hand_is_asked_for_its_memory(monkeypatch, stats, gibibytes):
    device = gpu("9.0")
    device.device_kind, device.memory_stats = "NVIDIA H100", lambda: stats
    monkeypatch.setattr("jmp_rewrite._devices.get_default_device", lambda: device)
    assert Device.named(None).memory_bytes == gibibytes * 2**30
    assert Device.named("A30").memory_bytes == 24 * 2**30


@pytest.mark.parametrize(
    ("names", "runs"),
    [
        (["TPU v3", "TPU v4", "TPU v4 lite", "T4", "A10", "L4", "RTX 5090", "MI300X"], False),
        (["TPU v5 lite", "TPU v6e", "TPU7x", "A100", "GH200", "B200", "B300"], True),
    ],
)
def test_where_tokamax_runs(names, runs):
    args = KernelArgs(*[jax.ShapeDtypeStruct((1, 128, 2, 64), "bfloat16")] * 3)
    for name in names:
        refusal = BACKENDS["tokamax"].refusal(args, Device.named(name)) or ""
        assert ("this device" not in refusal) == runs, name
