// Small products in which CuTe alone decides where each element lies, in registers and in shared memory.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cooperative_groups.h>

#include <cute/tensor.hpp>

using namespace cute;
using Plain = DefaultCopy;

// One warp computes a 32 x 32 x 64 product through shared memory.
template <class Mma, class Load, class Store, class Major, class A, class B, class Out>
__device__ void multiply_tile(const A* a, const B* b, Out* d) {
    __shared__ __align__(16) A a_shared[32 * 64];
    __shared__ __align__(16) B b_shared[32 * 64];
    __shared__ __align__(16) Out d_shared[32 * 32];
    const int lane = threadIdx.x;
    for (int i = lane; i < 32 * 64; i += 32) a_shared[i] = a[i], b_shared[i] = b[i];
    __syncwarp();

    auto mma = make_tiled_mma(Mma{}, Layout<Shape<_1, _1, _1>>{}, Tile<_32, _32, Underscore>{});
    auto thread = mma.get_slice(lane);
    Tensor a_tile = make_tensor(make_smem_ptr(a_shared), make_layout(Shape<_32, _64>{}, Major{}));
    Tensor b_tile = make_tensor(make_smem_ptr(b_shared), make_layout(Shape<_32, _64>{}, Major{}));
    Tensor d_tile = make_tensor(make_smem_ptr(d_shared), make_layout(Shape<_32, _32>{}, Major{}));
    Tensor a_fragment = thread.partition_fragment_A(a_tile);
    Tensor b_fragment = thread.partition_fragment_B(b_tile);
    Tensor sums = thread.partition_fragment_C(d_tile);

    auto load_a = make_tiled_copy_A(Copy_Atom<Load, A>{}, mma);
    auto load_b = make_tiled_copy_B(Copy_Atom<Load, B>{}, mma);
    copy(load_a, load_a.get_slice(lane).partition_S(a_tile), load_a.get_slice(lane).retile_D(a_fragment));
    copy(load_b, load_b.get_slice(lane).partition_S(b_tile), load_b.get_slice(lane).retile_D(b_fragment));
    clear(sums);
    gemm(mma, a_fragment, b_fragment, sums);

    Tensor results = make_fragment_like<Out>(sums);
    CUTE_UNROLL
    for (int i = 0; i < size(sums); i++) results(i) = Out(sums(i));
    auto store = make_tiled_copy_C(Copy_Atom<Store, Out>{}, mma);
    copy(store, store.get_slice(lane).retile_S(results), store.get_slice(lane).partition_D(d_tile));
    __syncwarp();
    for (int i = lane; i < 32 * 32; i += 32) d[i] = d_shared[i];
}

#define MIXED_PRODUCT(name, A, B, Out, ...) \
    extern "C" __global__ void name(const A* a, const B* b, Out* d) { multiply_tile<__VA_ARGS__>(a, b, d); }
#define PRODUCT(name, In, ...) MIXED_PRODUCT(name, In, In, __VA_ARGS__)

PRODUCT(f16_k8, half_t, half_t, SM80_16x8x8_F32F16F16F32_TN, SM75_U32x1_LDSM_N, SM90_U32x1_STSM_N, LayoutRight)
PRODUCT(f16_sums, half_t, half_t, SM80_16x8x16_F16F16F16F16_TN, SM75_U32x2_LDSM_N, SM90_U32x2_STSM_N, LayoutRight)
PRODUCT(bf16_k8_transposed, bfloat16_t, bfloat16_t, SM80_16x8x8_F32BF16BF16F32_TN, SM75_U16x2_LDSM_T,
        SM90_U16x2_STSM_T, LayoutLeft)
PRODUCT(f16_x2_transposed, half_t, half_t, SM80_16x8x16_F32F16F16F32_TN, SM75_U16x4_LDSM_T, SM90_U16x4_STSM_T,
        LayoutLeft)
PRODUCT(f16_x4_transposed, half_t, half_t, SM80_16x8x16_F32F16F16F32_TN, SM75_U16x8_LDSM_T, SM90_U16x8_STSM_T,
        LayoutLeft)
PRODUCT(f64_k4, double, double, SM90_16x8x4_F64F64F64F64_TN, Plain, Plain, LayoutRight)
PRODUCT(f64_k8, double, double, SM90_16x8x8_F64F64F64F64_TN, Plain, Plain, LayoutRight)
PRODUCT(f64_k16, double, double, SM90_16x8x16_F64F64F64F64_TN, Plain, Plain, LayoutRight)

// One warpgroup computes a 64 x N x 64 product from CuTe's canonical layouts, over sums that start as rubbish.
template <class Mma, template <class> class Atom, class Order, class A, class B, class Out>
__device__ void multiply_asynchronously(const A* a, const B* b, Out* d) {
    constexpr int N = size<1>(typename MMA_Traits<Mma>::Shape_MNK{});
    __shared__ __align__(1024) A a_shared[64 * 64];
    __shared__ __align__(1024) B b_shared[N * 64];
    const auto a_layout = make_layout(Shape<_64, _64>{}, Order{});
    const auto b_layout = make_layout(Shape<Int<N>, _64>{}, Order{});
    Tensor a_tile = make_tensor(make_smem_ptr(a_shared), tile_to_shape(Atom<A>{}, shape(a_layout)));
    Tensor b_tile = make_tensor(make_smem_ptr(b_shared), tile_to_shape(Atom<B>{}, shape(b_layout)));
#pragma unroll 1
    for (int i = threadIdx.x; i < 64 * 64; i += 128) a_tile(i) = a[a_layout(i)];
#pragma unroll 1
    for (int i = threadIdx.x; i < N * 64; i += 128) b_tile(i) = b[b_layout(i)];
    asm volatile("fence.proxy.async;" ::: "memory");
    __syncthreads();

    auto mma = make_tiled_mma(Mma{});
    auto thread = mma.get_slice(threadIdx.x);
    Tensor results = thread.partition_C(make_tensor(make_gmem_ptr(d), make_layout(Shape<_64, Int<N>>{}, Order{})));
    Tensor a_steps = thread.partition_fragment_A(a_tile);
    Tensor b_steps = thread.partition_fragment_B(b_tile);
    Tensor sums = thread.make_fragment_C(results);
    fill(sums, 7);
    warpgroup_fence_operand(sums);
    warpgroup_arrive();
    CUTE_UNROLL
    for (int step = 0; step < size<2>(a_steps); step++) {
        mma.accumulate_ = step ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero;
        gemm(mma, a_steps(_, _, step), b_steps(_, _, step), sums);
    }
    warpgroup_commit_batch();
    warpgroup_wait<0>();
    warpgroup_fence_operand(sums);
    CUTE_UNROLL
    for (int i = 0; i < size(sums); i++) results(i) = Out(sums(i));
}

#define ASYNCHRONOUS_PRODUCT(name, major, atom, Order)                             \
    extern "C" __global__ void name(const half_t* a, const half_t* b, half_t* d) { \
        using Mma = SM90_64x64x16_F32F16F16_SS<GMMA::Major::major, GMMA::Major::major>; \
        multiply_asynchronously<Mma, GMMA::atom, Order>(a, b, d); \
    }

ASYNCHRONOUS_PRODUCT(wgmma_unswizzled, K, Layout_K_INTER_Atom, LayoutRight)
ASYNCHRONOUS_PRODUCT(wgmma_unswizzled_transposed, MN, Layout_MN_INTER_Atom, LayoutLeft)
ASYNCHRONOUS_PRODUCT(wgmma_32_transposed, MN, Layout_MN_SW32_Atom, LayoutLeft)
ASYNCHRONOUS_PRODUCT(wgmma_64_transposed, MN, Layout_MN_SW64_Atom, LayoutLeft)

#define OF_WIDTH(n) \
    extern "C" __global__ void wgmma_n##n(const half_t* a, const half_t* b, half_t* d) { \
        using Mma = SM90_64x##n##x16_F32F16F16_SS<GMMA::Major::K, GMMA::Major::K>; \
        multiply_asynchronously<Mma, GMMA::Layout_K_SW128_Atom, LayoutRight>(a, b, d); \
    }

// The powers of two are Triton's.
OF_WIDTH(8) OF_WIDTH(24) OF_WIDTH(40) OF_WIDTH(48) OF_WIDTH(56) OF_WIDTH(72) OF_WIDTH(80) OF_WIDTH(88) OF_WIDTH(96)
OF_WIDTH(104) OF_WIDTH(112) OF_WIDTH(120) OF_WIDTH(136) OF_WIDTH(144) OF_WIDTH(152) OF_WIDTH(160) OF_WIDTH(168)
OF_WIDTH(176) OF_WIDTH(184) OF_WIDTH(192) OF_WIDTH(200) OF_WIDTH(208) OF_WIDTH(216) OF_WIDTH(224) OF_WIDTH(232)
OF_WIDTH(240) OF_WIDTH(248)

// Each block of a cluster hands its vectors to the next, through the pointer and the barrier of cooperative groups.
extern "C" __global__ void pass_on(const int4* from, int4* to) {
    __shared__ int4 inbox[64];
    const auto cluster = cooperative_groups::this_cluster();
    const int own = blockIdx.x * blockDim.x + threadIdx.x;
    cluster.sync();
    cluster.map_shared_rank(inbox, (cluster.block_rank() + 1) % cluster.num_blocks())[threadIdx.x] = from[own];
    cluster.sync();
    to[own] = inbox[threadIdx.x];
}

// Triton emits only some of the integer shapes and signs.
using S8 = int8_t;
using U8 = uint8_t;

#define WIDE_INTEGER_PRODUCT(A, B, n) \
    extern "C" __global__ void wgmma_##A##B##_n##n(const A* a, const B* b, int* d) { \
        multiply_asynchronously<SM90_64x##n##x32_S32##A##B##_SS_TN, GMMA::Layout_K_SW64_Atom, LayoutRight>(a, b, d); \
    }
#define INTEGER_PRODUCTS(A, B) \
    MIXED_PRODUCT(A##B##_k16, A, B, int, SM80_8x8x16_S32##A##B##S32_TN, SM75_U32x4_LDSM_N, Plain, LayoutRight) \
    MIXED_PRODUCT(A##B##_k32, A, B, int, SM80_16x8x32_S32##A##B##S32_TN, SM75_U32x4_LDSM_N, Plain, LayoutRight) \
    WIDE_INTEGER_PRODUCT(A, B, 64) WIDE_INTEGER_PRODUCT(A, B, 128) WIDE_INTEGER_PRODUCT(A, B, 256)

INTEGER_PRODUCTS(S8, S8)
INTEGER_PRODUCTS(S8, U8)
INTEGER_PRODUCTS(U8, S8)
INTEGER_PRODUCTS(U8, U8)

// One warp multiplies 4-bit integers, each of which comes in a byte. CuTe packs them.
template <class Mma, class A, class B>
__device__ void multiply_nibbles(const A* a, const B* b, int* d) {
    auto mma = make_tiled_mma(Mma{});
    auto thread = mma.get_slice(threadIdx.x);
    const auto layout = make_layout(Shape<_32, _64>{}, LayoutRight{});
    Tensor a_part = thread.partition_A(make_tensor(make_gmem_ptr(a), layout));
    Tensor b_part = thread.partition_B(make_tensor(make_gmem_ptr(b), layout));
    Tensor results = thread.partition_C(make_tensor(make_gmem_ptr(d), make_layout(Shape<_32, _32>{}, LayoutRight{})));
    using Traits = MMA_Traits<Mma>;
    Tensor a_fragment = make_tensor<typename Traits::ValTypeA>(shape(a_part));
    Tensor b_fragment = make_tensor<typename Traits::ValTypeB>(shape(b_part));
    Tensor sums = thread.make_fragment_C(results);
    CUTE_UNROLL
    for (int i = 0; i < size(a_part); i++) a_fragment(i) = typename Traits::ValTypeA(int(a_part(i)));
    CUTE_UNROLL
    for (int i = 0; i < size(b_part); i++) b_fragment(i) = typename Traits::ValTypeB(int(b_part(i)));
    clear(sums);
    gemm(mma, a_fragment, b_fragment, sums);
    copy(sums, results);
}

#define NIBBLE_PRODUCT(A, B, m, k) \
    extern "C" __global__ void A##4##B##4_k##k(const A##8* a, const B##8* b, int* d) { \
        multiply_nibbles<SM80_##m##x8x##k##_S32##A##4##B##4S32_TN>(a, b, d); \
    }
#define NIBBLE_PRODUCTS(A, B) NIBBLE_PRODUCT(A, B, 8, 32) NIBBLE_PRODUCT(A, B, 16, 64)

NIBBLE_PRODUCTS(S, S)
NIBBLE_PRODUCTS(S, U)
NIBBLE_PRODUCTS(U, S)
NIBBLE_PRODUCTS(U, U)
