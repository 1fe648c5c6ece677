"""Measurements that take too long for a test, grouped by the question that they answer."""
