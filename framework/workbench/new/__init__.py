"""`visionrig new`: writes a project from a task's template."""
