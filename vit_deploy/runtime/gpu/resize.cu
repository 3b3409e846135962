// Pillow's resampling of 8-bit images: two passes, weights in 22-bit fixed point, and rounding to 8 bits in between.
// resize.py compiles it with NVRTC, and fills in the passes.

typedef long long i64;

// One pass over one image. It resizes along "steps", and does so for each of the "lines" across them.
struct Pass {
    i64 source, source_step, source_line, source_channel;  // an address, and strides in bytes of either sign
    i64 alpha;                                             // from a pixel's red to its alpha; 0 if it has none
    i64 target, target_step, target_line, target_channel;
    i64 length, resized, start, kept;  // as images.resize.Axis
    i64 lines;
    i64 table, table_row;  // for each kept position, as ints: its first source step, how many follow, their weights
    i64 real_start, real_end;  // the source steps outside these are padding, and are never read
    i64 fill, background;      // colours, with red in the lowest byte
    i64 grey;                  // whether the source's colours are mixed, as in Pillow's mode L
};

enum Filter { NEAREST, BOX, BILINEAR, HAMMING, BICUBIC, LANCZOS, LINEAR };  // the last is BILINEAR with no antialiasing

constexpr int BITS = 22;
constexpr double PI = 3.14159265358979323846;

template <typename T>
__device__ T& at(i64 address) {
    return *reinterpret_cast<T*>(address);
}

__device__ double sinc(double x) { return x == 0 ? 1 : sin(x * PI) / (x * PI); }

__device__ double weight(int filter, double x) {
    if (filter == BOX) return x > -0.5 && x <= 0.5;
    if (filter == LANCZOS) return -3 <= x && x < 3 ? sinc(x) * sinc(x / 3) : 0;
    x = fabs(x);
    if (filter == BICUBIC) return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
    if (x >= 1) return 0;
    if (filter == BILINEAR || filter == LINEAR) return 1 - x;
    return x == 0 ? 1 : sinc(x) * (0.54f + 0.46f * cos(x * PI));
}

// A thread for each kept position of pass blockIdx.y. `radius` is the filter's, at a scale of 1.
extern "C" __global__ void weigh(i64 passes, int filter, double radius) {
    const Pass pass = at<Pass>(passes + blockIdx.y * sizeof(Pass));
    const i64 index = (i64)blockIdx.x * blockDim.x + threadIdx.x, position = pass.start + index;
    if (index >= pass.kept) return;
    const i64 row = pass.table + index * pass.table_row;
    const double scale = (double)pass.length / pass.resized;
    i64 first = 0, count = 0;  // a position with no weights is padding
    if (position >= 0 && position < pass.resized && filter == NEAREST) {
        double centre = scale * 0.5;
        for (i64 step = 0; step < position; ++step) centre += scale;  // a product would round the other way at ties
        first = centre < pass.length ? (i64)centre : pass.length - 1;
        count = 1;
        at<int>(row + 8) = 1 << BITS;
    } else if (position >= 0 && position < pass.resized) {
        const double stretch = filter == LINEAR ? 1 : fmax(scale, 1.0), reach = radius * stretch, shrink = 1 / stretch;
        const double centre = (position + 0.5) * scale;
        first = (i64)fmax(centre - reach + 0.5, 0.0);
        count = (i64)fmin(centre + reach + 0.5, (double)pass.length) - first;
        double total = 0;
        for (i64 tap = 0; tap < count; ++tap) total += weight(filter, (tap + first - centre + 0.5) * shrink);
        for (i64 tap = 0; tap < count; ++tap) {
            const double share = weight(filter, (tap + first - centre + 0.5) * shrink) / (total == 0 ? 1 : total);
            at<int>(row + 8 + 4 * tap) = (int)(share * (1 << BITS) + (share < 0 ? -0.5 : 0.5));
        }
    }
    at<int>(row) = (int)first;
    at<int>(row + 4) = (int)count;
}

// An alpha channel that is zero everywhere is unused. So the pass is told of it only by a thread that finds a value.
extern "C" __global__ void find_alpha(i64 pass, i64 red, i64 alpha, i64 height, i64 width, i64 down, i64 across) {
    const i64 threads = (i64)gridDim.x * blockDim.x;
    for (i64 pixel = (i64)blockIdx.x * blockDim.x + threadIdx.x; pixel < height * width; pixel += threads) {
        if (at<unsigned char>(red + alpha + pixel / width * down + pixel % width * across)) {
            at<Pass>(pass).alpha = alpha;
            return;
        }
    }
}

__device__ int level_of(i64 colour, int channel) { return (int)(colour >> 8 * channel) & 255; }

__device__ void read_pixel(const Pass& pass, i64 source, int* levels) {
    const int alpha = pass.alpha ? at<unsigned char>(source + pass.alpha) : 255;
    for (int channel = 0; channel < 3; ++channel) {
        const int value = at<unsigned char>(source + channel * pass.source_channel);
        const int mixed = value * alpha + level_of(pass.background, channel) * (255 - alpha) + 128;
        levels[channel] = pass.alpha ? ((mixed >> 8) + mixed) >> 8 : value;
    }
    if (pass.grey) {
        levels[0] = levels[1] = levels[2] = (levels[0] * 19595 + levels[1] * 38470 + levels[2] * 7471 + 0x8000) >> 16;
    }
}

// The threads of blockIdx.y share the pixels of that pass. With `normalise` the target holds floats.
extern "C" __global__ void blend(i64 passes, int normalise, float mean_r, float mean_g, float mean_b, float std_r,
                                 float std_g, float std_b) {
    const Pass pass = at<Pass>(passes + blockIdx.y * sizeof(Pass));
    const float mean[3] = {mean_r, mean_g, mean_b}, deviation[3] = {std_r, std_g, std_b};
    const bool along = pass.target_step < pass.target_line;  // neighbouring threads write neighbouring pixels
    const i64 threads = (i64)gridDim.x * blockDim.x;
    for (i64 pixel = (i64)blockIdx.x * blockDim.x + threadIdx.x; pixel < pass.kept * pass.lines; pixel += threads) {
        const i64 index = along ? pixel % pass.kept : pixel / pass.lines;
        const i64 line = along ? pixel / pass.kept : pixel % pass.lines;
        const i64 row = pass.table + index * pass.table_row;
        const int first = at<int>(row), count = at<int>(row + 4);
        i64 source = pass.source + line * pass.source_line + first * pass.source_step;
        int sums[3] = {1 << (BITS - 1), 1 << (BITS - 1), 1 << (BITS - 1)};
        for (int tap = 0; tap < count; ++tap, source += pass.source_step) {
            const int share = at<int>(row + 8 + 4 * tap);
            int levels[3] = {level_of(pass.fill, 0), level_of(pass.fill, 1), level_of(pass.fill, 2)};
            if (first + tap >= pass.real_start && first + tap < pass.real_end) read_pixel(pass, source, levels);
            for (int channel = 0; channel < 3; ++channel) sums[channel] += share * levels[channel];
        }
        for (int channel = 0; channel < 3; ++channel) {
            const int sum = count ? sums[channel] >> BITS : level_of(pass.fill, channel);
            const int level = sum < 0 ? 0 : sum > 255 ? 255 : sum;
            const i64 target =
                pass.target + line * pass.target_line + index * pass.target_step + channel * pass.target_channel;
            if (normalise) {
                at<float>(target) = (level / 255.0f - mean[channel]) / deviation[channel];
            } else {
                at<unsigned char>(target) = (unsigned char)level;
            }
        }
    }
}
