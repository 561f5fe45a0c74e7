"""The one model of cost: the bytes that XLA stores, and the time that a device takes.

`fusion` says which values reach memory, `timeline` for how long, and `roofline` what moving and
multiplying them takes. The plan, the cut, the budget, kernels, float8 and `explain` all ask here.
"""
