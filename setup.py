"""Maps the top-level gin/ and baselines/ folders into the wheel; the rest is in pyproject.toml."""

from setuptools import find_namespace_packages, setup

CONFIGS = "dopamine_memento.configs"
BASELINES = "dopamine_memento.baselines"

setup(
    packages=[
        *find_namespace_packages(include=["dopamine_memento*"], exclude=["*.__pycache__"]),
        BASELINES,
        CONFIGS,
        *(f"{CONFIGS}.{folder}" for folder in find_namespace_packages("gin")),
    ],
    package_dir={CONFIGS: "gin", BASELINES: "baselines"},
    package_data={"": ["*.gin", "*.html", "*.json"]},
)
