"""From a plan to the rewritten program, in which each cast is a node that says why it is there."""
