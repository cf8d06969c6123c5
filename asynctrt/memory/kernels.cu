// Copies and fills of device memory. kernels.py packs the arguments, and `make kernels` compiles
// this file into kernels.ptx.

typedef unsigned char Byte;
typedef unsigned long long Size;

struct Axis {
    Size length;
    long long target_stride, source_stride;  // In bytes.
};

struct StridedCopy {
    Byte *target;
    const Byte *source;  // Null for a fill.
    Size value;          // What a fill writes.
    Size item_size;      // 1, 2, 4 or 8.
    Size count, rank;
    Axis axes[32];  // The innermost first.
};

struct Piece {
    Byte *target;
    const Byte *source;
    Size size;
};

struct Pieces {
    Piece pieces[128];
};

static __device__ Size first_index() { return (Size)blockIdx.x * blockDim.x + threadIdx.x; }

static __device__ Size index_step() { return (Size)gridDim.x * blockDim.x; }

template <typename Item>
static __device__ void store(Byte *target, const Byte *source, bool is_fill, Size value) {
    *(Item *)target = is_fill ? (Item)value : *(const Item *)source;
}

// Each thread turns an element's number into a position on each axis, and so into two addresses.
extern "C" __global__ void strided_copy(const StridedCopy job) {
    const bool is_fill = !job.source;
    for (Size element = first_index(); element < job.count; element += index_step()) {
        Byte *target = job.target;
        const Byte *source = job.source;
        Size rest = element;
#pragma unroll 1
        for (Size axis = 0; axis < job.rank; axis++) {
            const long long position = rest % job.axes[axis].length;
            rest /= job.axes[axis].length;
            target += position * job.axes[axis].target_stride;
            source += position * job.axes[axis].source_stride;
        }
        if (job.item_size == 1) store<Byte>(target, source, is_fill, job.value);
        else if (job.item_size == 2) store<unsigned short>(target, source, is_fill, job.value);
        else if (job.item_size == 4) store<unsigned>(target, source, is_fill, job.value);
        else store<Size>(target, source, is_fill, job.value);
    }
}

template <typename Unit>
static __device__ void copy_units(const Piece piece) {
    for (Size unit = first_index(); unit < piece.size / sizeof(Unit); unit += index_step())
        ((Unit *)piece.target)[unit] = ((const Unit *)piece.source)[unit];
}

// Row y of the grid copies piece y, in the widest unit that its addresses and size allow.
extern "C" __global__ void copy_pieces(const Pieces job) {
    const Piece piece = job.pieces[blockIdx.y];
    const Size bits = (Size)piece.target | (Size)piece.source | piece.size;
    if (bits % sizeof(uint4) == 0) copy_units<uint4>(piece);
    else if (bits % sizeof(unsigned) == 0) copy_units<unsigned>(piece);
    else copy_units<Byte>(piece);
}
