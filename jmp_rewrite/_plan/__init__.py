"""From a graph to a plan: the format of each operand, result and gradient, and the reason.

`facts` looks at how each value is made, and gives each op one of the `forms`. `uses` looks at who
reads it: `needs` says which op raises which of the `causes`, whose table says which forms each
passes. `guards` keeps some products in float32, and `plan` decides the rest.
"""
