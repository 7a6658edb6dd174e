"""Installs one name, `ascwfbp`: users' projects often have a solver.py or profiler.py already."""

from setuptools import Extension, find_packages, setup

FOLDERS = {"ascwfbp": "ascwfbp", "ascwfbp.profiler": "profiler", "ascwfbp.solver": "solver"}

setup(
    packages=[
        package
        for name, folder in FOLDERS.items()
        for package in (name, *(f"{name}.{inner}" for inner in find_packages(folder)))
    ],
    package_dir=FOLDERS,
    package_data={"": ["py.typed", "*.json", "*.npz"]},
    # Without a compiler, torch's operators stand in for it.
    ext_modules=[
        Extension(
            "ascwfbp.wire._kernels",
            ["ascwfbp/wire/kernels.c"],
            extra_compile_args=["-O3"],
            optional=True,
        )
    ],
)
