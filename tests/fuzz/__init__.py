"""Random attentions and losses, rewritten and compared with float32.

A few of each run as tests. For more: `PYTHONPATH=.:tests python -m fuzz kernel --count 2000`.
"""
