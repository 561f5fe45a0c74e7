"""From a graph to a plan: the format of each operand, result and gradient, and the reason.

`facts` looks at how each value is made, `uses` at what its readers need, and `plan` decides.
"""
