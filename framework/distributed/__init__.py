"""Distributed training: launching processes, collectives, and the DDP and FSDP strategies."""
