"""Lets SGLang be imported on a plain CPU. Each of its processes runs this file first."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class Absent(ModuleType):
    """Stands in for sgl_kernel. Every name can be imported, and calling any is an error."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{self.__name__}.{name}")

    def __call__(self, *args, **options):
        raise NotImplementedError(f"{self.__name__} was called, but these tests run without it")


class AbsentKernels:
    def find_spec(self, name, path, target=None):
        # SGLang has scalar types of its own for when their module is missing.
        if name.partition(".")[0] == "sgl_kernel" and name != "sgl_kernel.scalar_type":
            return ModuleSpec(name, self)
        return None

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.append(AbsentKernels())
# torchvision's C++ operators don't load beside a CPU build of torch, and only this module insists on them.
sys.modules["torchvision._meta_registrations"] = ModuleType("torchvision._meta_registrations")
