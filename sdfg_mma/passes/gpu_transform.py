"""DaCe's transformation to the GPU, less the simplify() that it gives each nested graph.

That would undo our repairs, and misread fused nodes.
"""

import dace
from dace import properties
from dace.transformation import transformation
from dace.transformation.interstate import GPUTransformSDFG

from sdfg_mma.codegen.internals import rebound


@properties.make_properties
@transformation.explicit_cf_compatible
class OffloadUnsimplified(GPUTransformSDFG):
    def apply(self, region: object, sdfg: dace.SDFG) -> None:
        self.simplify = False
        rebound(GPUTransformSDFG.apply, GPUTransformSDFG=OffloadUnsimplified)(self, region, sdfg)
