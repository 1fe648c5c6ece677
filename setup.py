"""Packaging. The metadata is in pyproject.toml; this file puts configs/ inside the package."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["framework", "framework.*"]), "framework.recipes"],
    package_dir={"framework": "framework", "framework.recipes": "configs"},
    package_data={
        "framework": ["py.typed"],
        "": ["templates/*"],
        "framework.recipes": ["*.yaml", "*/*.yaml"],
    },
)
