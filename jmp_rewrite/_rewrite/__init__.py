"""The rewriter: trace, plan, emit. docs/architecture.md is the map."""
