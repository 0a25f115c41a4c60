// The histories of kernels/transport/histories.py, a vector at a time.
//
// Photons wait in a queue for each stage. A round tops up the walks with new histories, tracks them all to
// their next collision, and scatters them there. Collisions leave sources of trials behind, and those are
// tried and tracked whenever their queues fill. Every photon has its own random numbers, so none of this
// order shows in the result.

#define DPT_STAGE __attribute__((noinline))

namespace dpt {

// A tag holds the history's number in its job, the plane that it would score in, and whether it has scattered.
constexpr int PLANE_SHIFT = 13, ORDER_SHIFT = 15, HISTORY_MASK = (1 << PLANE_SHIFT) - 1;
static_assert(JOB_HISTORIES <= 1 << PLANE_SHIFT && JOB_HISTORIES % WIDTH == 0);

// `proposed` is the bound under which the last step proposed a collision, or 0. Each proposal shrinks `slack`,
// and the flight stops when that falls below 1. Then `proposed` is the attenuation there and `pixel` is the voxel.
// A trial's tag is its place in `trials`.
struct Flight {
    Ints tag, pixel;
    Reals energy, slack;
    Triple origin, velocity;
    Reals gone, end, proposed;
    Stream stream;
};
// A trial's score needs no more fields than these first ones.
constexpr int SCORING_FIELDS = 4;

struct Source {
    Triple position, direction;
    Reals energy, weight;
    Stream stream;
    Ints table, tag, site, left;
};

// What a trial needs only if it arrives.
struct Trials {
    float luck[QUEUE_SLOTS], tag[QUEUE_SLOTS], site[QUEUE_SLOTS], event[QUEUE_SLOTS];
};

// What each flight of a queue finds just ahead of it.
struct Surroundings {
    unsigned voxel[QUEUE_SLOTS], cell[QUEUE_SLOTS], row[QUEUE_SLOTS], needed[QUEUE_SLOTS];
    float mu[QUEUE_SLOTS], bound[QUEUE_SLOTS], shift[QUEUE_SLOTS], per_density[4][QUEUE_SLOTS];
};

struct Fraction {
    Reals over, under;

    DPT_INLINE Ints operator<(const Fraction& other) const { return over * other.under < other.over * under; }
    DPT_INLINE Fraction or_less(const Fraction& other) const {
        const Ints less = *this < other;
        return {less ? over : other.over, less ? under : other.under};
    }
};

DPT_INLINE void add_steps(wp::int64* sum, double steps) {
    __atomic_fetch_add(sum, i64(__builtin_elementwise_rint(clamp(steps, -MOST_STEPS, MOST_STEPS))), __ATOMIC_RELAXED);
}

template <class Medium, class Beam, class Tally> struct Transport {
    const Medium medium;
    const Beam beam;
    const Tally tally;
    const float *densities, *seeds;
    const float steps, least_weight = float(LEAST_WEIGHT) / beam.trials;

    Queue<Flight> walks, connections, ended, arrived;
    // Sources whose trials follow the phase function, and those whose trials are aimed.
    Queue<Source> sources[2];
    alignas(VECTOR_BYTES) Trials trials;
    alignas(VECTOR_BYTES) Surroundings around;
    wp::int64* images;
    double totals[TOTALS];

    // For the VJP: the worth and the number of each history's scores that lie ahead, and its last event.
    bool replaying;
    double ahead[JOB_HISTORIES];
    int scores_ahead[JOB_HISTORIES], sites[JOB_HISTORIES], events[JOB_HISTORIES];

    Transport(const Medium& medium, const Beam& beam, const Tally& tally, const float* densities, const float* seeds, float steps)
        : medium(medium), beam(beam), tally(tally), densities(densities), seeds(seeds), steps(steps) {}

    // It is too large for the stacks of some threads, so `new (ticket)` puts it in scratch.
    static void* operator new(decltype(sizeof 0), const wp::array_t<wp::int64>& ticket) {
        static_assert(sizeof(Transport) <= SCRATCH_BYTES);
        return (void*)__atomic_fetch_add(ticket.data + 2, SCRATCH_BYTES, __ATOMIC_RELAXED);
    }

    DPT_INLINE Detector<Beam> detector() const { return {beam}; }
    DPT_INLINE const float* density(int material) const { return densities + i64(material) * medium.voxels; }

    DPT_INLINE Flight launch(const Triple& position, const Triple& direction, Reals energy, Stream stream, Ints tag) const {
        Flight f{tag, 0, energy, 1 / stream.draw(0), position, times(beam.to_index, direction), 0, 0, 0, stream.skip(1)};
        Reals enter = 0, leave = detector().hit(position, direction, f.pixel);
        const auto clip = [&](Reals at, float size, Reals speed) {
            const Reals room = room_ahead(at, Reals(size), speed), pace = pace_of(speed);
            enter = greater((room - size) * pace, enter), leave = lesser(room * pace, leave);
        };
        clip(position.x, medium.sizes[0], f.velocity.x);
        clip(position.y, medium.sizes[1], f.velocity.y);
        clip(position.z, medium.sizes[2], f.velocity.z);
        f.origin = advance(position, enter, f.velocity), f.end = leave - enter;
        return f;
    }

    // Short loops over the whole queue let the processor overlap their loads, which one long loop does not.
    DPT_STAGE void look_ahead(const Queue<Flight>& flights, int count) {
        const int materials = medium.materials, stride = medium.stride;
        const float voxel_mm = medium.voxel_mm;
        for (int first = 0; first < count; first += WIDTH) {
            const Flight f = flights.get(first);
            const Voxels index(medium.sizes, advance(f.origin, f.gone + medium.nudge_mm, f.velocity));
            store(around.voxel + first, as<Bits>(index.cell(medium.sizes, 0)));
            store(around.cell + first, as<Bits>(index.cell(medium.sizes, BLOCK_SHIFT) * stride));
            store(around.row + first, as<Bits>(energy_bin(f.energy) * stride));
        }
        // The bound takes all the materials, so it is found first. The last group's rows stay in `around`.
        const int last = stride - 4;
        for (int group = 0; group <= last; group += 4) read_cells(group, count, true);
        for (int group = last; group >= 0; group -= 4) {
            if (group != last) read_cells(group, count, false);
            for (int j = 0; j < lesser(4, materials - group); ++j) {
                // Voxels miss the caches. One is read only if it decides the step and may hold the material.
                for (int first = 0; first < count; first += WIDTH) {
                    const Ints decides = (flights.get(first).proposed > 0) | (load<WIDTH>(around.bound + first) * voxel_mm > 1);
                    const Ints needed = decides & (load<WIDTH>(around.per_density[j] + first) > 0);
                    store(around.needed + first, load<WIDTH>(around.voxel + first) & as<Bits>(needed));
                }
                const float* values = density(group + j);
                const bool fresh = group + j == (last < materials ? last : last - 4);
                for (int first = 0; first < count; first += WIDTH) {
                    const Reals before = fresh ? Reals(0) : load<WIDTH>(around.mu + first);
                    store(around.mu + first, before + load<WIDTH>(around.per_density[j] + first) * gather(values, around.needed + first));
                }
            }
        }
    }

    // Looks up four materials. One that a cell lacks gets no attenuation there.
    DPT_INLINE void read_cells(int group, int count, bool bounding) {
        const int materials = medium.materials;
        for (int first = 0; first < count; first += WIDTH) {
            const auto per_density = gather_quads(medium.attenuation.data + group, around.row + first);
            const auto highest = gather_quads(medium.cells.data + group, around.cell + first);
            Reals bound = group ? load<WIDTH>(around.bound + first) : Reals(0);
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                if (group + j >= materials) {
                    store(around.shift + first, highest.at[j]);
                    break;
                }
                bound += per_density.at[j] * highest.at[j];
                store(around.per_density[j] + first, highest.at[j] > 0 ? per_density.at[j] : Reals(0));
            }
            if (bounding) store(around.bound + first, bound);
        }
    }

    // Steps every flight until it ends, and then moves it to `out`, unless it is a trial that has been stopped.
    DPT_STAGE void track(Queue<Flight>& flights, Queue<Flight>& out, bool walking) {
        const float nudge_mm = medium.nudge_mm, voxel_mm = medium.voxel_mm;
        const wp::vec3i sizes = medium.sizes;
        const bool whole = walking || replaying;
        int done = 0;
        for (int count = flights.size, kept; count; count = kept) {
            look_ahead(flights, count);
            kept = 0;
            for (int first = 0; first < count; first += WIDTH) {
                Flight f = flights.get(first);
                const Triple probe = advance(f.origin, f.gone + nudge_mm, f.velocity);
                const Voxels index(sizes, probe);
                const Reals mu = load<WIDTH>(around.mu + first), highest = load<WIDTH>(around.bound + first);
                f.slack = f.proposed > 0 ? f.slack * (1 - mu / f.proposed) : f.slack;
                const Ints stops = f.slack < 1, dense = highest * voxel_mm > 1;
                const Reals bound = clamp(dense ? mu : highest, Reals(LEAST_MU), Reals(MOST_MU));
                const Ints width = dense ? Ints(1) : Ints(1) << convert<int>(load<WIDTH>(around.shift + first));
                // Division is slow, so distances are compared as fractions, and only the shortest is divided out.
                const auto to_face = [&](Reals at, Ints voxel, Reals speed) {
                    const Reals room = room_ahead(at - convert<float>(voxel & -width), convert<float>(width), speed);
                    return Fraction{greater(room, Reals(0)), greater(abs(speed), Reals(LEAST_SPEED))};
                };
                Fraction face = to_face(probe.x, index.x, f.velocity.x).or_less(to_face(probe.y, index.y, f.velocity.y));
                face = face.or_less(to_face(probe.z, index.z, f.velocity.z));
                face.over += nudge_mm * face.under;
                const Fraction free{-logarithm(f.stream.draw(0)), bound}, step = free.or_less(face);
                const Ints active = lane_numbers() < count - first, proposes = free < face;
                const Reals gone = f.gone + step.over / step.under;
                const Ints goes_on = ~stops & ((proposes ? gone : gone + 0.5f * nudge_mm) < f.end);
                f.stream = f.stream.skip(1);
                Flight last = f;
                f.gone = gone, f.proposed = proposes ? bound : Reals(0);
                kept = flights.put(kept, active & goes_on, f);
                if (!whole) {
                    done = out.put<SCORING_FIELDS>(done, active & ~goes_on & ~stops, last);
                    continue;
                }
                last.gone = stops ? last.gone : greater(f.end, Reals(0)), last.proposed = stops ? mu : Reals(0);
                last.pixel = stops ? as<Ints>(load<WIDTH>(around.voxel + first)) : f.pixel;
                done = out.put(done, active & ~goes_on & (walking ? Ints(-1) : ~stops), last);
            }
        }
        flights.size = 0, out.size = done;
    }

    // Scores a photon, and returns what that is worth to the VJP.
    DPT_INLINE float arrive(int tag, int pixel, float energy, float weight) {
        weight *= steps;
        const float score = weight * (medium.response[0] + medium.response[1] * energy);
        const int slot = (tally.planes > 1 ? tag >> PLANE_SHIFT & 3 : 0) * beam.pixels[0] * beam.pixels[1] + pixel;
        if (seeds) {
            const float worth = score * (seeds[slot] / as<float>(tally.largest.data[0]));
            ahead[tag & HISTORY_MASK] += replaying ? -worth : worth;
            scores_ahead[tag & HISTORY_MASK] += worth == 0 ? 0 : replaying ? -1 : 1;
            return worth;
        }
        add_steps(images + slot, score);
        const float hardness = energy * medium.hardness_per_kev;
        totals[MOMENTS] += weight, totals[MOMENTS + 1] += weight * hardness;
        totals[MOMENTS + 2] += weight * hardness * hardness;
        return 0;
    }

    // Adds the derivative of the log-likelihood of flights, and of the events that began them unless `site` is -1.
    DPT_STAGE void pay(const Flight& f, Ints mask, Reals worth, Ints site, Ints event) {
        const Reals piece = f.gone * (1.0f / TRACK_SAMPLES), jitter = Stream{f.stream.counter, ~f.stream.key}.draw(0);
        const Ints row = energy_bin(f.energy) * medium.stride;
        Ints voxels[TRACK_SAMPLES];
#pragma clang loop unroll(disable)
        for (int k = 0; k < TRACK_SAMPLES; ++k)
            voxels[k] = Voxels(medium.sizes, advance(f.origin, (jitter + float(k)) * piece, f.velocity)).cell(medium.sizes, 0);
        for (unsigned bits = mask_bits(mask & (worth != 0)); bits; bits &= bits - 1) {
            const int lane = __builtin_ctz(bits);
            const float* factors = medium.factors.data + event[lane];
            float total = 0;
            for (int m = 0; m < medium.materials && site[lane] >= 0; ++m)
                total += density(m)[site[lane]] * factors[m * 2 * TRANSFER_BINS];
            for (int m = 0; m < medium.materials; ++m) {
                wp::int64* sums = tally.gradient.data + i64(m) * medium.voxels;
                if (site[lane] >= 0) add_steps(sums + site[lane], worth[lane] * (factors[m * 2 * TRANSFER_BINS] / total));
                const float loss = -worth[lane] * piece[lane] * medium.attenuation.data[row[lane] + m];
                for (int k = 0; k < TRACK_SAMPLES; ++k) add_steps(sums + voxels[k][lane], loss);
            }
        }
    }

    DPT_STAGE void finish_trials() {
        track(connections, arrived, false);
        for (int first = 0; first < arrived.size; first += WIDTH) {
            const Flight f = arrived.get(first);
            Reals worth = 0;
            Ints site = 0, event = 0;
            for (int lane = 0; lane < lesser(WIDTH, arrived.size - first); ++lane) {
                const int slot = f.tag[lane];
                const float weight = greater(f.slack[lane] * trials.luck[slot], 1.0f) * least_weight;
                const float value = arrive(as<int>(trials.tag[slot]), f.pixel[lane], f.energy[lane], weight);
                if (replaying)
                    worth[lane] = value, site[lane] = as<int>(trials.site[slot]), event[lane] = as<int>(trials.event[slot]);
            }
            if (replaying) pay(f, Ints(-1), worth, site, event);
        }
    }

    // Makes one trial from every source in a queue.
    DPT_STAGE void try_sources(bool aimed) {
        Queue<Source>& queue = sources[aimed];
        int kept = 0;
        for (int first = 0; first < queue.size; first += WIDTH) {
            Source s = queue.get(first);
            const Ints active = lane_numbers() < queue.size - first, kind = s.table & 1;
            const Reals one = s.stream.draw(0), other = s.stream.draw(1);
            Triple direction;
            Reals turn, weight = s.weight;
            if (aimed) {
                Triple normal;
                const Triple target = detector().point((one - 0.5f) * beam.size[0], (other - 0.5f) * beam.size[1], normal);
                const Triple way = target - detector().in_frame(s.position);
                const Reals nearness = 1 / sqrt(dot(way, way));
                direction = nearness * way;
                turn = 0.5f * dot(direction - s.direction, direction - s.direction);
                weight *= beam.size[0] * beam.size[1] * greater(-dot(direction, normal), Reals(0)) * nearness * nearness;
            } else {
                turn = draw_turn(medium.quantiles.data, s.table, s.energy, one);
                direction = deflect(s.direction, turn, other);
            }
            const Reals ratio = energy_ratio(kind, s.energy, turn);
            const Ints event = factor_index(kind, s.energy, turn);
            if (aimed) {
                const Reals factor = gather(medium.factors.data, (s.table & ~1) * TRANSFER_BINS + event);
                weight *= 0.5f * ratio * (1 + ratio * (ratio - turn * (2 - turn))) * factor;
            }
            const Reals energy = greater(s.energy * ratio, Reals(float(LOWEST_KEV)));
            const int slot = connections.size;
            Flight f = launch(s.position, direction, energy, s.stream.skip(2), slot + lane_numbers());
            f.slack *= weight * (1 / least_weight);
            const Ints hits = active & (f.pixel >= 0) & (f.slack >= 1);
            const Packer pack(mask_bits(hits));
            store(trials.luck + slot, pack(s.stream.draw(2))), store(trials.tag + slot, pack(as<Reals>(s.tag)));
            if (replaying) store(trials.site + slot, pack(as<Reals>(s.site))), store(trials.event + slot, pack(as<Reals>(event)));
            connections.push(hits, f);
            store(connections.rows[0] + slot, as<Reals>(f.tag));
            s.left -= 1, s.stream.counter += 2 * unsigned(BRANCH);
            kept = queue.put(kept, active & (s.left > 0), s);
            if (connections.full()) finish_trials();
        }
        queue.size = kept;
    }

    DPT_STAGE void plan_trials(const Source& collided, const Quad<Reals>& kinds, Reals total, Ints mask) {
        const Reals gap = greater(detector().clearance(detector().unskew(detector().in_frame(collided.position))), Reals(0));
        const Reals solid_angle = beam.size[0] * beam.size[1] / (gap * gap), rounding = collided.stream.draw(4);
        const Ints cell = Voxels(medium.sizes, collided.position).cell(medium.sizes, medium.importance_shift);
        const Reals wanted = beam.trials * gather(medium.importance.data, cell);
#pragma clang loop unroll(disable)
        for (int kind = COMPTON; kind <= RAYLEIGH; ++kind) {
            const Reals share = kinds.at[kind], heaviest = kinds.at[kind + 2] * solid_angle;
            const Reals mean = lesser(wanted * share * lesser(heaviest, Reals(1)), Reals(float(MOST_TRIALS)));
            const Ints aims = heaviest < 1;
            Source s = collided;
            s.weight = (aims ? 1 / total : share) / mean, s.left = convert<int>(mean + rounding);
            s.stream.counter = collided.stream.bits(5) + kind * unsigned(BRANCH);
            s.table += kind;
            s.tag = (s.tag & HISTORY_MASK) | (s.tag >> ORDER_SHIFT != 0 ? Ints(MULTIPLE) : Ints(kind)) << PLANE_SHIFT;
#pragma clang loop unroll(disable)
            for (int aimed = 0; aimed < 2; ++aimed) {
                const Ints taken = mask & (s.left > 0) & (aimed ? aims : ~aims);
                if (any(taken)) sources[aimed].push(taken, s);
                while (sources[aimed].full()) try_sources(aimed);
            }
        }
    }

    void finish_sources() {
        for (int aimed = 0; aimed < 2; ++aimed)
            while (sources[aimed].size) try_sources(aimed);
        finish_trials();
    }

    // Pays walks for the flight that has ended. Returns which have scores ahead.
    DPT_STAGE Ints pay_walks(const Flight& f, Ints active) {
        Reals worth = 0;
        Ints site = -1, event = 0;
        for (unsigned bits = mask_bits(active); bits; bits &= bits - 1) {
            const int lane = __builtin_ctz(bits), history = f.tag[lane] & HISTORY_MASK;
            active[lane] = -(scores_ahead[history] > 0);
            worth[lane] = ahead[history];
            if (f.tag[lane] >> ORDER_SHIFT) site[lane] = sites[history], event[lane] = events[history];
        }
        pay(f, active, worth, site, event);
        return active;
    }

    DPT_STAGE void collide() {
        Reals absorbed = 0, unscattered = 0, escaped = 0;
        for (int first = 0; first < ended.size; first += WIDTH) {
            const Flight f = ended.get(first);
            Ints active = lane_numbers() < ended.size - first;
            if (replaying) active = pay_walks(ended.get(first), active);
            const Ints collides = active & (f.proposed > 0), leaves = active & ~collides, order = f.tag >> ORDER_SHIFT;
            unscattered += (leaves & (order == 0)) ? f.energy : 0, escaped += (leaves & (order != 0)) ? f.energy : 0;
            if (beam.trials == 0)
                for (unsigned bits = mask_bits(leaves & (order != 0) & (f.pixel >= 0)); bits; bits &= bits - 1) {
                    const int lane = __builtin_ctz(bits);
                    arrive(f.tag[lane], f.pixel[lane], f.energy[lane], 1);
                }

            const Ints voxel = collides & f.pixel, bin = energy_bin(f.energy);
            const Reals target = f.stream.draw(0) * f.proposed;
            Ints material = 0;
            Reals below = 0, total = 1;
            for (int m = 0; m < medium.materials; ++m) {
                const Reals per_density = gather(medium.attenuation.data + m, bin * medium.stride);
                const Reals part = per_density * gather(density(m), voxel & (below <= target));
                const Ints holds = (part > 0) & (below <= target);
                material = holds ? m : material, total = holds ? per_density : total, below += part;
            }
            const auto kinds = gather_quads(medium.kinds.data, 4 * (bin * medium.materials + material));
            const Triple position = advance(f.origin, f.gone, f.velocity), direction = times(beam.to_frame, f.velocity);
            if (beam.trials > 0)
                plan_trials({position, direction, f.energy, 0, f.stream, 2 * material, f.tag, voxel, 0}, kinds, total, collides);

            const Reals outcome = f.stream.draw(1);
            const Ints kind = outcome < kinds.at[COMPTON] ? Ints(COMPTON) : Ints(RAYLEIGH);
            const Ints survives = collides & (outcome < kinds.at[COMPTON] + kinds.at[RAYLEIGH]);
            const Reals turn = draw_turn(medium.quantiles.data, 2 * material + kind, f.energy, f.stream.draw(2));
            const Reals energy = greater(f.energy * energy_ratio(kind, f.energy, turn), Reals(float(LOWEST_KEV)));
            absorbed += collides ? f.energy - (survives ? energy : 0) : 0;
            const Ints plane = order != 0 ? Ints(MULTIPLE) : kind;
            const Ints tag = (f.tag & HISTORY_MASK) | plane << PLANE_SHIFT | 1 << ORDER_SHIFT;
            walks.push(survives, launch(position, deflect(direction, turn, f.stream.draw(3)), energy, f.stream.skip(6), tag));
            if (replaying) {
                const Ints event = factor_index(kind, f.energy, turn);
                for (unsigned bits = mask_bits(survives); bits; bits &= bits - 1) {
                    const int lane = __builtin_ctz(bits), history = tag[lane] & HISTORY_MASK;
                    sites[history] = voxel[lane], events[history] = event[lane];
                }
            }
        }
        for (int lane = 0; lane < WIDTH; ++lane) {
            totals[ABSORBED] += absorbed[lane] * ENERGY_STEPS, totals[UNSCATTERED] += unscattered[lane] * ENERGY_STEPS;
            totals[ESCAPED] += escaped[lane] * ENERGY_STEPS;
        }
    }

    // Starts the job's histories from `number` on. Its histories are a batch apart, from `first`.
    DPT_INLINE void emit(u64 key, int first, int number, int count) {
        const Ints numbers = number + lane_numbers();
        const Stream stream = start_streams(key, first + numbers * tally.batches);
        const Reals along = beam.field_centre[0] + (stream.draw(0) - 0.5f) * beam.field_size[0];
        const Reals up = beam.field_centre[1] + (stream.draw(1) - 0.5f) * beam.field_size[1];
        Triple normal;
        const Triple target = detector().point(along, up, normal), source = broadcast(beam.source);
        const Triple start = beam.lead_mm > 0 ? advance(target, Reals(-beam.lead_mm), source) : source, way = target - start;
        const int lines = medium.lines.shape[0] / 4;
        const auto line = gather_quads(medium.lines.data, 4 * lesser(convert<int>(stream.draw(2) * float(lines)), Ints(lines - 1)));
        const Reals energy = stream.draw(3) < line.at[0] ? line.at[1] : line.at[2];
        const Triple position = times(beam.to_index, start - broadcast(beam.corner));
        const Ints wanted = (numbers < count) & (replaying ? load<WIDTH>(scores_ahead + number) > 0 : Ints(-1));
        walks.push(wanted, launch(position, 1 / sqrt(dot(way, way)) * way, energy, stream.skip(4), numbers));
    }

    DPT_STAGE void follow(u64 key, int first, int count) {
        for (int number = 0; number < count || walks.size;) {
            for (; number < count && !walks.full(); number += WIDTH) emit(key, first, number, count);
            track(walks, ended, true);
            collide();
            // A walk is paid what is left after the trials of its earlier collisions.
            if (replaying) finish_sources();
        }
        finish_sources();
    }

    void run_job(u64 key, int batch, int first, int count) {
        images = tally.images.data + i64(batch) * tally.planes * beam.pixels[0] * beam.pixels[1];
        for (double& total : totals) total = 0;
        for (int h = 0; seeds && h < JOB_HISTORIES; ++h) ahead[h] = 0, scores_ahead[h] = 0;
        for (int run = 0; run < (seeds ? 2 : 1); ++run) replaying = run, follow(key, first, count);
        for (int t = 0; !seeds && t < TOTALS; ++t) add_steps(tally.totals.data + batch * TOTALS + t, totals[t]);
    }
};

// A job's histories are all of one batch, and jobs side by side are of different ones, so they share no sums.
template <class Medium, class Beam, class Tally>
void follow_jobs(const wp::array_t<wp::int64>& ticket, const Medium& medium, const Beam& beam, const float* densities,
                 u64 key, int first_batch, int histories, const float* seeds, float steps, const Tally& tally) {
    auto& transport = *new (ticket) Transport<Medium, Beam, Tally>(medium, beam, tally, densities, seeds, steps);
    const int batches = tally.batches;
    for (i64 job; (job = take_job(ticket)) / batches < (histories - 1) / (batches * JOB_HISTORIES) + 1;) {
        const int first = job / batches * batches * JOB_HISTORIES + job % batches;
        const int count = lesser((histories - first + batches - 1) / batches, JOB_HISTORIES);
        if (count > 0) transport.run_job(key, (first_batch + first) % batches, first, count);
    }
}

}  // namespace dpt
