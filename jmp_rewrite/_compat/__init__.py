"""Everything that comes from `jax._src` or differs between JAX versions.

When a JAX release breaks the package, this is the folder to fix.
"""

from jmp_rewrite._compat.calls import *  # noqa: F403
from jmp_rewrite._compat.jaxprs import *  # noqa: F403
from jmp_rewrite._compat.kernels import *  # noqa: F403
from jmp_rewrite._compat.sources import *  # noqa: F403
