"""Models of a continuing task, whose Q-function and marginal ratio do not depend on the step."""
