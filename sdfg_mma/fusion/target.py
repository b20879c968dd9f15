"""What fusion knows of the kernels that its products will get."""

from collections.abc import Callable
from dataclasses import dataclass

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.fusion.scope import Unfusable
from sdfg_mma.planning.tilings import Constraints
from sdfg_mma.product.contraction import Contraction
from sdfg_mma.product.flattening import flatten
from sdfg_mma.product.product import Product


@dataclass(frozen=True)
class Target:
    arch: GpuArch
    constraints: Constraints
    takes_residues: Callable[[Product], bool]  # if it is left alone

    def native_product(self, work: Contraction) -> Product:
        """For a fusion that only the native kernels serve. Raises Unfusable if residues gain more than it could."""
        whole = flatten(work, in_kernel=False, may_overlap=False).product
        if any(map(self.takes_residues, whole.members)):
            raise Unfusable("only a product that is left alone takes residues")
        return whole
