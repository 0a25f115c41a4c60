// From pixels to rays in FP64, and from a ray's gradient back to its view. The formulas are those of
// kernels/projection/cameras.py.

// Vectors wider than a register never cross a library boundary, so their ABI does not matter.
#pragma clang diagnostic ignored "-Wpsabi"

namespace dpt {

constexpr double INFINITE = __builtin_inf();

template <class T, int N = LANES<T>> using Mask = decltype(Vec<T, N>() < Vec<T, N>());

struct Scene {
    const double* cameras;
    const wp::vec2d* beams;
    const double* poses;
    bool explicit_rays;  // they count as one view with one row
    int pose_stride, view_count, rows, columns, samples;
    int size[3];
    double to_index[3][3], origin[3];

    template <class WarpScene>
    Scene(const WarpScene& scene, const wp::array_t<double>& pose)
        : cameras(scene.cameras.data),
          beams(scene.beams.data),
          poses(pose.data),
          explicit_rays(scene.beams.shape[0] == 0),
          pose_stride(pose.shape[0] > 12 ? 12 : 0),
          view_count(explicit_rays ? 1 : scene.beams.shape[0]),
          rows(scene.rows),
          columns(scene.columns),
          samples(scene.samples) {
        for (int i = 0; i < 3; ++i) {
            size[i] = scene.size[i];
            origin[i] = scene.origin[i];
            for (int j = 0; j < 3; ++j) to_index[i][j] = scene.to_index.data[i][j];
        }
    }
};

// The three coordinates in which a beam's rays are affine. For a pixel they are its distance along the column
// step in columns, its row, and its height in mm above the plane that touches a cylinder at column 0.
template <class D> struct Place {
    D u, v, w;
};

// One coordinate of a ray, as a function of a place.
struct Affine {
    double term[4];

    template <class D> DPT_INLINE D operator()(const Place<D>& at) const {
        return at.w * term[3] + (at.v * term[2] + (at.u * term[1] + term[0]));
    }
};

// The places that give rays' starts and directions. They differ only for explicit rays, for which they are
// simply the start and the direction.
template <class D> struct Places {
    Place<D> start, direction;
};

// Component i of a cross product.
template <class X, class Y> DPT_INLINE auto cross(const X& x, const Y& y, int i) {
    return x[(i + 1) % 3] * y[(i + 2) % 3] - x[(i + 2) % 3] * y[(i + 1) % 3];
}

template <class X, class Y> DPT_INLINE auto dot(const X& x, const Y& y) {
    return x[0] * y[0] + x[1] * y[1] + x[2] * y[2];
}

// The rays `start + s * direction` of one view, or all explicit rays: in the world less the pose's translation,
// and in voxel indices.
struct Beam {
    Affine world_start[3] = {}, world_direction[3] = {}, start[3], direction[3];
    const double *pose, *numbers;
    bool parallel = false;
    // A cylinder's frame at column 0. The normal is `inverse_area` times the cross product of the two steps.
    double curvature = 0, pitch = 0, inverse_area = 0, tangent[3] = {}, normal[3] = {};

    __attribute__((noinline)) Beam(const Scene& scene, int view)
        : pose(scene.poses + i64(view) * scene.pose_stride), numbers(scene.cameras + i64(view) * 12) {
        if (scene.explicit_rays)
            for (int i = 0; i < 3; ++i) world_start[i].term[1 + i] = world_direction[i].term[1 + i] = 1;
        else read_view(scene.beams[view]);
        for (int i = 0; i < 3; ++i) world_start[i].term[0] -= pose[9 + i];
#pragma nounroll
        for (int k = 0; k < 4; ++k) {
            double from[3] = {}, along[3] = {};
            for (int j = 0; j < 3; ++j) {
                for (int i = 0; i < 3; ++i) {
                    from[j] += pose[3 * i + j] * world_start[i].term[k];
                    along[j] += pose[3 * i + j] * world_direction[i].term[k];
                }
                if (k == 0) from[j] -= scene.origin[j];
            }
            for (int i = 0; i < 3; ++i) {
                start[i].term[k] = dot(scene.to_index[i], from);
                direction[i].term[k] = dot(scene.to_index[i], along);
            }
        }
    }

    template <class D> DPT_INLINE Place<D> locate_pixels(D row, D column) const {
        return curvature == 0 ? Place<D>{column, row, 0} : locate_on_cylinder(row, column);
    }

    template <int N> DPT_INLINE Places<Vec<double, N>> read_rays(Vec<int, N> ray) const {
        Vec<double, N> x[6];
        for (int lane = 0; lane < N; ++lane)
            for (int k = 0; k < 6; ++k) x[k][lane] = numbers[6 * i64(ray[lane]) + k];
        return {{x[0], x[1], x[2]}, {x[3] - x[0], x[4] - x[1], x[5] - x[2]}};
    }

    DPT_INLINE Place<double> read_direction(int ray) const {
        const double* x = numbers + 6 * i64(ray);
        return {x[3] - x[0], x[4] - x[1], x[5] - x[2]};
    }

    // Given the partials for the pixels' positions, writes those for the column step and the row step.
    template <class D>
    DPT_INLINE void differentiate_steps(const Place<D>& at, D column, const D* by_pixel, D* by_column,
                                        D* by_row) const {
        for (int i = 0; i < 3; ++i) by_column[i] = at.u * by_pixel[i], by_row[i] = at.v * by_pixel[i];
        if (curvature == 0) return;
        // The column step sets the angle and the tangent, and both steps set the normal.
        const D along = dot(by_pixel, tangent), inward = dot(by_pixel, normal);
        const D sine = at.u * (pitch * curvature), cosine = 1.0 - at.w * curvature;
        const D by_pitch = column * (cosine * along + sine * inward) - at.u * along;
        D by_area[3];
        for (int i = 0; i < 3; ++i) by_area[i] = (by_pixel[i] - inward * normal[i]) * (inverse_area * at.w);
        for (int i = 0; i < 3; ++i) {
            by_column[i] += by_pitch * tangent[i] + cross(numbers + 9, by_area, i);
            by_row[i] += cross(by_area, numbers + 6, i);
        }
    }

private:
    DPT_INLINE void read_view(wp::vec2d constants) {
        parallel = constants[0] != 0, curvature = constants[1];
        const double *beam = numbers, *origin = numbers + 3, *column_step = numbers + 6, *row_step = numbers + 9;
        if (curvature != 0) {
            double area[3], to_source[3];
            for (int i = 0; i < 3; ++i) area[i] = cross(column_step, row_step, i), to_source[i] = beam[i] - origin[i];
            pitch = sqrt(dot(column_step, column_step));
            inverse_area = (dot(area, to_source) < 0 ? -1 : 1) / sqrt(dot(area, area));
            for (int i = 0; i < 3; ++i) tangent[i] = column_step[i] / pitch, normal[i] = inverse_area * area[i];
        }
        for (int i = 0; i < 3; ++i) {
            const Affine pixel = {{parallel ? origin[i] : origin[i] - beam[i], column_step[i], row_step[i], normal[i]}};
            world_start[i] = parallel ? pixel : Affine{{beam[i]}};
            world_direction[i] = parallel ? Affine{{beam[i]}} : pixel;
        }
    }

    // The series for half the angle hold to rounding over a full turn.
    template <class D> __attribute__((noinline)) Place<D> locate_on_cylinder(D row, D column) const {
        const D half = column * (0.5 * pitch * curvature), square = half * half;
        D sinc = 1, cosine = 1;
#pragma unroll
        for (int n = 28; n > 0; n -= 2) {
            sinc = 1.0 - square * (1.0 / (n * (n + 1))) * sinc;
            cosine = 1.0 - square * (1.0 / (n * (n - 1))) * cosine;
        }
        return {column * sinc * cosine, row, square * sinc * sinc * (2 / curvature)};
    }
};

}  // namespace dpt
