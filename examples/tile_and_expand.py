"""Tiles a MatMul with DaCe's own tools, moves it to the GPU, and expands the tile inside the kernel that results."""

import dace
import numpy as np
from dace import properties
from dace.libraries.blas import MatMul
from dace.sdfg.utils import node_path_graph
from dace.transformation import transformation

import sdfg_mma

M, N, K = (dace.symbol(name) for name in "MNK")


@dace.program
def tiled(A: dace.float16[M, K], B: dace.float16[K, N], C: dace.float32[M, N]):
    C[:] = A @ B


@properties.make_properties
@transformation.explicit_cf_compatible
class TileMatMul(transformation.SingleStateTransformation):
    """Puts a product of whole matrices into a map over the tiles of its result."""

    product = transformation.PatternNode(MatMul)
    tile = properties.Property(dtype=int, default=64, desc="Rows and columns of a tile")

    @classmethod
    def expressions(cls):
        return [node_path_graph(cls.product)]

    def can_be_applied(self, graph, expr_index, sdfg, permissive=False):
        node = self.product
        memlets = [edge.data for edge in graph.all_edges(node)]
        is_plain = graph.entry_node(node) is None and not (node.transA or node.transB)
        are_whole = all(one.subset == sdfg.make_array_memlet(one.data).subset for one in memlets)
        return is_plain and are_whole and [one.subset.dims() for one in memlets] == [2, 2, 2]

    def apply(self, graph, sdfg):
        node, (result,) = self.product, graph.out_edges(self.product)
        m, n = result.data.subset.size()
        entry, exit_ = graph.add_map("tiles", {"i": f"0:{m}:{self.tile}", "j": f"0:{n}:{self.tile}"})
        rows, columns = f"i:Min(i + {self.tile}, {m})", f"j:Min(j + {self.tile}, {n})"  # the last tiles are ragged
        for edge in graph.in_edges(node):
            height, width = edge.data.subset.size()
            window = f"{rows}, 0:{width}" if edge.dst_conn == "_a" else f"0:{height}, {columns}"
            graph.remove_edge(edge)
            memlet = dace.Memlet(data=edge.data.data, subset=window)
            graph.add_memlet_path(edge.src, entry, node, dst_conn=edge.dst_conn, memlet=memlet)
        graph.remove_edge(result)
        memlet = dace.Memlet(data=result.data.data, subset=f"{rows}, {columns}", wcr=result.data.wcr)
        graph.add_memlet_path(node, exit_, result.dst, src_conn=result.src_conn, memlet=memlet)


def main() -> None:
    sdfg = tiled.to_sdfg()
    sdfg.apply_transformations(TileMatMul, options={"tile": 64})
    sdfg.apply_gpu_transformations()  # each tile becomes a thread block
    sdfg.apply_transformations(sdfg_mma.GpuMmaExpander, options={"strict": True})

    run = sdfg_mma.compile(sdfg)
    print(run.report)
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, shape).astype(np.float16) for shape in ((150, 72), (72, 100)))
    c = np.empty((150, 100), np.float32)
    run(A=a, B=b, C=c)
    np.testing.assert_array_equal(c, a.astype(np.float64) @ b.astype(np.float64))
    print(f"{', '.join(kernel.name for kernel in run.kernels)} agrees with NumPy on the {run.device}")


if __name__ == "__main__":
    main()
