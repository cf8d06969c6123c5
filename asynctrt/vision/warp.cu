// Samples frames through their matrices, converts colour, normalises and stores, a thread for each
// pixel and a row of the grid for each frame. kernel.py packs the argument, and on_host.py does
// the same arithmetic in numpy. Every read is at coordinates that were clamped to the frame.

typedef unsigned char Byte;

enum Kind { PACKED, NV12_LIMITED, NV12_FULL, IMAGE, ZEROS };
enum Channels { RGB, BGR, LUMA, YUV420 };
enum Dtype { UINT8, INT8, INT32, FLOAT16, BFLOAT16, FLOAT32 };

struct Style {
    int width, height, planes, frames, channels_last, channels, dtype, item_size, has_border;
    float border[3], mean[6], scale[6];
};

struct Source {
    Byte *target;  // The frame's first channel in the model's input, or null.
    Byte *image;   // Where to keep the frame's channels alone, or null.
    const Byte *first;
    long long row_stride, second_stride, second_offset;
    int width, height, kind;
    float red_share, blue_share, matrix[9];
};

struct Batch {
    Style style;
    Source sources[32];
};

struct Colour {
    float a, b, c;
};

struct Point {
    float x, y;
};

#define INLINE static __device__ __forceinline__

INLINE float clamp(float value, float low, float high) {
    return fminf(fmaxf(value, low), high);  // NaN becomes `low`.
}

INLINE Colour read_chroma(const Source &s, int x, int y) {
    const Byte *pair = s.first + s.second_offset + y * s.second_stride + 2 * x;
    return {(float)__ldg(pair), (float)__ldg(pair + 1), 0};
}

INLINE Colour read_rgb(const Source &s, int x, int y) {
    const Byte *row = s.first + y * s.row_stride;
    if (s.kind == PACKED) {
        const Byte *red = row + x * s.second_stride, *green = red + s.second_offset;
        return {(float)__ldg(red), (float)__ldg(green), (float)__ldg(green + s.second_offset)};
    }
    Colour chroma = read_chroma(s, x / 2, y / 2);
    float luma = __ldg(row + x), u = chroma.a - 128, v = chroma.b - 128;
    if (s.kind == NV12_LIMITED) {
        luma = fmaxf(luma - 16, 0) * (255.f / 219);
        u *= 255.f / 224;
        v *= 255.f / 224;
    }
    float red = 2 * (1 - s.red_share) * v, blue = 2 * (1 - s.blue_share) * u;
    float green = (s.red_share * red + s.blue_share * blue) * (1 / (s.red_share + s.blue_share - 1));
    return {clamp(luma + red, 0, 255), clamp(luma + green, 0, 255), clamp(luma + blue, 0, 255)};
}

INLINE Colour read_luma(const Source &s, int x, int y) {
    if (s.kind != PACKED) return {(float)__ldg(s.first + y * s.row_stride + x), 0, 0};
    Colour rgb = read_rgb(s, x, y);
    return {rgb.b + 0.299f * (rgb.a - rgb.b) + 0.114f * (rgb.c - rgb.b), 0, 0};
}

INLINE Colour blend(Colour p, Colour q, float share) {
    return {p.a + (q.a - p.a) * share, p.b + (q.b - p.b) * share, p.c + (q.c - p.c) * share};
}

INLINE Point map(const Source &s, float x, float y) {
    const float *m = s.matrix;
    float w = m[6] * x + m[7] * y + m[8];
    return {(m[0] * x + m[1] * y + m[2]) / w, (m[3] * x + m[4] * y + m[5]) / w};
}

template <Colour read(const Source &, int, int)>
INLINE Colour sample(const Source &s, int width, int height, Point at, bool has_border, Colour border) {
    float x = clamp(at.x, -1, width), y = clamp(at.y, -1, height);
    if (has_border && (x == -1 || x == width || y == -1 || y == height)) return border;
    float left = floorf(x), top = floorf(y);
    Colour taps[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int column = (int)left + i % 2, row = (int)top + i / 2;
        int near_column = min(max(column, 0), width - 1), near_row = min(max(row, 0), height - 1);
        taps[i] = read(s, near_column, near_row);
        if (has_border && (column != near_column || row != near_row)) taps[i] = border;
    }
    return blend(blend(taps[0], taps[1], x - left), blend(taps[2], taps[3], x - left), y - top);
}

INLINE void sample_planes(const Style &style, const Source &s, int x, int y, float *values) {
    const float *b = style.border;
    bool has_border = style.has_border;
    if (style.channels == YUV420) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            Point at = map(s, 2 * x + i / 2, 2 * y + i % 2);
            values[i] = sample<read_luma>(s, s.width, s.height, at, has_border, {b[0], 0, 0}).a;
        }
        Point at = map(s, 2 * x + 0.5f, 2 * y + 0.5f);
        at = {(at.x - 0.5f) / 2, (at.y - 0.5f) / 2};
        int width = (s.width + 1) / 2, height = (s.height + 1) / 2;
        Colour chroma = sample<read_chroma>(s, width, height, at, has_border, {b[1], b[2], 0});
        values[4] = chroma.a;
        values[5] = chroma.b;
    } else if (style.channels == LUMA) {
        values[0] = sample<read_luma>(s, s.width, s.height, map(s, x, y), has_border, {b[0], 0, 0}).a;
    } else {
        bool swap = style.channels == BGR;
        Colour border = {swap ? b[2] : b[0], b[1], swap ? b[0] : b[2]};
        Colour rgb = sample<read_rgb>(s, s.width, s.height, map(s, x, y), has_border, border);
        values[0] = swap ? rgb.c : rgb.a;
        values[1] = rgb.b;
        values[2] = swap ? rgb.a : rgb.c;
    }
}

#ifdef __CUDACC__
INLINE unsigned half_bits(float value) {  // cuda_fp16.h does not come with NVRTC.
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

INLINE unsigned encode(float value, int dtype) {
    unsigned bits = __float_as_uint(value);
    switch (dtype) {
        case UINT8: return __float2int_rn(clamp(value, 0, 255));
        case INT8: return __float2int_rn(clamp(value, -128, 127));
        case INT32: return __float2int_rn(value);
        case FLOAT16: return half_bits(value);
        case BFLOAT16: return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        default: return bits;
    }
}

INLINE unsigned load(const Byte *base, long long index, int item_size) {
    if (item_size == 1) return base[index];
    return item_size == 2 ? ((const unsigned short *)base)[index] : ((const unsigned *)base)[index];
}

INLINE void store(Byte *base, long long index, int item_size, unsigned bits) {
    if (item_size == 1) base[index] = bits;
    else if (item_size == 2) ((unsigned short *)base)[index] = bits;
    else ((unsigned *)base)[index] = bits;
}

extern "C" __global__ void warp(const __grid_constant__ Batch batch) {
    const Style &style = batch.style;
    const Source &s = batch.sources[blockIdx.y];
    long long count = (long long)style.width * style.height, threads = gridDim.x * blockDim.x;
    for (long long pixel = blockIdx.x * blockDim.x + threadIdx.x; pixel < count; pixel += threads) {
        float values[6] = {};
        unsigned x = (unsigned)pixel % style.width, y = (unsigned)pixel / style.width;
        if (s.kind < IMAGE) sample_planes(style, s, x, y, values);
#pragma unroll
        for (int plane = 0; plane < 6; plane++) {
            if (plane >= style.planes) break;
            long long kept = plane * count + pixel;
            unsigned bits = 0;
            if (s.kind < IMAGE) {
                bits = encode((values[plane] - style.mean[plane]) * style.scale[plane], style.dtype);
            } else if (s.kind == IMAGE) {
                bits = load(s.first, kept, style.item_size);
            }
            long long index = style.channels_last ? pixel * style.planes * style.frames + plane : kept;
            if (s.target) store(s.target, index, style.item_size, bits);
            if (s.image) store(s.image, kept, style.item_size, bits);
        }
    }
}
