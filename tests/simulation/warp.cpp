// Enough of CUDA to run warp.cu on the host, and to note which bytes of a frame it reads.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#define __device__
#define __forceinline__ inline
#define __global__
#define __grid_constant__

using std::max;
using std::min;

static struct { unsigned x, y; } gridDim, blockDim, blockIdx, threadIdx;
static uint64_t lowest, highest;

static unsigned char __ldg(const unsigned char *address) {
    lowest = min(lowest, (uint64_t)address);
    highest = max(highest, (uint64_t)address + 1);
    return *address;
}

static unsigned __float_as_uint(float value) {
    unsigned bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static int __float2int_rn(float value) {
    return fmin(fmax(rint(value), INT32_MIN), INT32_MAX);
}

static unsigned half_bits(float value) {
    float size = fabsf(value);
    int exponent = max(ilogbf(size), -14);
    int bits = size >= 65520 ? 0x7c00 : ((exponent + 14) << 10) + (int)rintf(ldexpf(size, 10 - exponent));
    return std::signbit(value) << 15 | bits;
}

#include "warp.cu"

extern "C" int argument_size() { return sizeof(Batch); }

extern "C" void run(const char *argument, unsigned blocks, unsigned source, uint64_t *read) {
    Batch batch;
    memcpy(&batch, argument, sizeof batch);
    lowest = UINT64_MAX, highest = 0;
    gridDim.x = blocks, blockDim.x = 256, blockIdx.y = source;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) warp(batch);
    read[0] = lowest, read[1] = highest;
}
