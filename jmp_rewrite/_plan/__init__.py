"""From a graph to a plan: the format of each operand, result and gradient, and the reason.

`analysis` goes forward, and finds the `facts` about each value and each op's role in `forms`.
`uses` goes backward, and finds who reads each value: `needs` says which op raises which of the
`causes`. `guards` keeps some products in float32, and `plan` decides the rest.
"""
