"""Maps the top-level gin/ folder into the wheel; the rest is in pyproject.toml."""

from setuptools import find_namespace_packages, setup

CONFIGS = "dopamine_memento.configs"

setup(
    packages=[
        *find_namespace_packages(include=["dopamine_memento*"], exclude=["*.__pycache__"]),
        CONFIGS,
        *(f"{CONFIGS}.{folder}" for folder in find_namespace_packages("gin")),
    ],
    package_dir={CONFIGS: "gin"},
    package_data={"": ["*.gin", "*.html"]},
)
