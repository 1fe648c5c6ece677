"""Mirrors a run to remote storage, such as S3, and downloads it again."""
