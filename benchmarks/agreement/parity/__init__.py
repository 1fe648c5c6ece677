"""The comparison with Detectron2. reference.py runs in its environment, and the rest in ours."""
