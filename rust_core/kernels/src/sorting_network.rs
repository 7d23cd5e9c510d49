//! A sorting network for any number of wires, in steps that keep up to 16 wires in registers.
//!
//! Each wire is a few vectors, so one run sorts as many columns as they have lanes. The network is Batcher's
//! bitonic sorter with all comparators in the same direction. Wires beyond the last then act as +∞, and they
//! all share one sentinel wire.

use fearless_simd::prelude::*;

/// The number of vectors on a wire. Each step locates its wires once for all of them.
pub(crate) const WIRE_VECTORS: usize = 4;

/// Applies comparators, each given as a low and a high index, to `$vectors`. Missing vectors act as +∞.
macro_rules! compare {
    ($vectors:ident: $($low:literal $high:literal),*) => {{
        $(if $high < $vectors.len() {
            ($vectors[$low], $vectors[$high]) =
                ($vectors[$low].min($vectors[$high]), $vectors[$low].max($vectors[$high]));
        })*
    }};
}

/// The comparator pattern of a step.
#[derive(Clone, Copy)]
enum StepKind {
    /// Sorts up to 16 wires.
    Sort,
    /// The first stages of a merge: compares wires at mirrored positions, then applies half-cleaners to each
    /// half.
    Flip,
    /// The later stages of a merge: compares wires half the width apart, then a quarter, and so on.
    Clean,
    /// Like `Clean`, for each run of this many wires. Used where runs are too short to justify one step each.
    Runs(u8),
}

/// A comparator pattern applied to `width` wires.
struct Step {
    kind: StepKind,
    width: u8,
    /// The wire indices, in ascending order.
    wires: [u32; 16],
}

/// The steps of a network, in execution order.
pub(crate) struct SortingNetwork(Vec<Step>);

impl SortingNetwork {
    /// Builds a network that partitions `n` values into classes. `class` maps a rank to its class and must be
    /// non-decreasing. The order within a class is unspecified, which saves steps.
    pub fn new(n: usize, class: impl Fn(usize) -> usize) -> Self {
        let mut steps = Vec::new();
        let mut push = |kind, width: usize, wire: &dyn Fn(usize) -> usize| {
            let wire_count = (0..width).take_while(|&i| wire(i) < n).count();
            let (kind, width) = match kind {
                StepKind::Sort => (kind, wire_count.next_multiple_of(2).max(4)),
                StepKind::Flip | StepKind::Runs(_) if wire_count > width / 2 => (kind, width),
                _ => (StepKind::Clean, wire_count.next_power_of_two()),
            };
            if wire_count > 1 {
                let wires = std::array::from_fn(|i| if i < wire_count { wire(i) } else { n } as u32);
                steps.push(Step { kind, width: width as u8, wires });
            }
        };
        // Each run is merged as early as possible, while it is still in the cache.
        for end in (16..=n.next_power_of_two().max(16)).step_by(16) {
            push(StepKind::Sort, 16, &|i| end - 16 + i);
            for run in (5..=end.trailing_zeros()).map(|level| 1 << level).filter(|run| end - run / 2 < n) {
                let start = end - run;
                let mut size = run / 16;
                for offset in 0..size {
                    push(StepKind::Flip, 16, &|i| {
                        start + i * size + if i < 8 { offset } else { size - 1 - offset }
                    });
                }
                while size >= 16 {
                    let stride = size / 16;
                    for first in (start..end.min(n)).step_by(size).flat_map(|block| block..block + stride) {
                        push(StepKind::Clean, 16, &|i| first + i * stride);
                    }
                    size = stride;
                }
                for first in (start..end.min(n)).step_by(16).filter(|_| size > 1) {
                    push(StepKind::Runs(size as u8), 16, &|i| first + i);
                }
            }
        }
        // A step within one class is redundant, unless a later required step reads its output.
        let mut read_later = vec![false; n];
        steps.reverse();
        steps.retain(|step| {
            let wires = || step.wires.iter().map(|&wire| wire as usize).filter(|&wire| wire < n);
            let is_required =
                wires().any(|wire| read_later[wire] || class(wire) != class(step.wires[0] as usize));
            wires().for_each(|wire| read_later[wire] |= is_required);
            is_required
        });
        steps.reverse();
        Self(steps)
    }

    pub fn step_count(&self) -> usize {
        self.0.len()
    }

    /// Runs the network in place, and calls `on_step` before each step. `wires` holds the `n` wires followed
    /// by the sentinel, which must hold the maximum value.
    #[inline(always)]
    pub fn run<S: Simd, V: SimdBase<S>>(
        &self,
        simd: S,
        wires: &mut [V::Element],
        on_step: &mut impl FnMut(),
    ) {
        for step in &self.0 {
            on_step();
            // Loads the wires, applies the comparators between them, and stores them.
            macro_rules! network {
                ($width:literal: $($low:literal $high:literal),*) => {
                    apply_step::<S, V, $width>(simd, wires, &step.wires, #[inline(always)] |v| {
                        compare!(v: $($low $high),*)
                    })
                };
            }
            macro_rules! sort {
                ($width:literal) => {
                    apply_step::<S, V, $width>(
                        simd,
                        wires,
                        &step.wires,
                        #[inline(always)]
                        |v| sort_vectors(v),
                    )
                };
            }
            match (step.kind, step.width) {
                (StepKind::Sort, 4) => sort!(4),
                (StepKind::Sort, 6) => sort!(6),
                (StepKind::Sort, 8) => sort!(8),
                (StepKind::Sort, 10) => sort!(10),
                (StepKind::Sort, 12) => sort!(12),
                (StepKind::Sort, 14) => sort!(14),
                (StepKind::Sort, _) => sort!(16),
                (StepKind::Flip, _) => network!(16:
                    0 15, 1 14, 2 13, 3 12, 4 11, 5 10, 6 9, 7 8,
                    0 4, 1 5, 2 6, 3 7, 8 12, 9 13, 10 14, 11 15,
                    0 2, 1 3, 4 6, 5 7, 8 10, 9 11, 12 14, 13 15,
                    0 1, 2 3, 4 5, 6 7, 8 9, 10 11, 12 13, 14 15
                ),
                (StepKind::Clean, 16) => network!(16:
                    0 8, 1 9, 2 10, 3 11, 4 12, 5 13, 6 14, 7 15,
                    0 4, 1 5, 2 6, 3 7, 8 12, 9 13, 10 14, 11 15,
                    0 2, 1 3, 4 6, 5 7, 8 10, 9 11, 12 14, 13 15,
                    0 1, 2 3, 4 5, 6 7, 8 9, 10 11, 12 13, 14 15
                ),
                (StepKind::Runs(8), _) => network!(16:
                    0 4, 1 5, 2 6, 3 7, 8 12, 9 13, 10 14, 11 15,
                    0 2, 1 3, 4 6, 5 7, 8 10, 9 11, 12 14, 13 15,
                    0 1, 2 3, 4 5, 6 7, 8 9, 10 11, 12 13, 14 15
                ),
                (StepKind::Runs(4), _) => network!(16:
                    0 2, 1 3, 4 6, 5 7, 8 10, 9 11, 12 14, 13 15,
                    0 1, 2 3, 4 5, 6 7, 8 9, 10 11, 12 13, 14 15
                ),
                (StepKind::Runs(_), _) => network!(16: 0 1, 2 3, 4 5, 6 7, 8 9, 10 11, 12 13, 14 15),
                (StepKind::Clean, 8) => network!(8:
                    0 4, 1 5, 2 6, 3 7,
                    0 2, 1 3, 4 6, 5 7,
                    0 1, 2 3, 4 5, 6 7
                ),
                (StepKind::Clean, 4) => network!(4: 0 2, 1 3, 0 1, 2 3),
                (StepKind::Clean, _) => network!(2: 0 1),
            }
        }
    }
}

/// Sorts each lane of up to 16 `vectors`. For 4, 8, 12 or 16, no network with fewer comparators is known.
#[inline(always)]
pub(crate) fn sort_vectors<S: Simd, V: SimdBase<S>, const COUNT: usize>(vectors: &mut [V; COUNT]) {
    let vectors = vectors.as_mut_slice();
    match COUNT {
        ..=4 => compare!(vectors: 0 2, 1 3, 0 1, 2 3, 1 2),
        5..=8 => compare!(vectors:
            0 2, 1 3, 4 6, 5 7, 0 4, 1 5, 2 6, 3 7, 0 1, 2 3, 4 5, 6 7,
            2 4, 3 5, 1 4, 3 6, 1 2, 3 4, 5 6
        ),
        9..=12 => compare!(vectors:
            0 8, 1 7, 2 6, 3 11, 4 10, 5 9, 0 1, 2 5, 3 4, 6 9, 7 8, 10 11,
            0 2, 1 6, 5 10, 9 11, 0 3, 1 2, 4 6, 5 7, 8 11, 9 10,
            1 4, 3 5, 6 8, 7 10, 1 3, 2 5, 6 9, 8 10,
            2 3, 4 5, 6 7, 8 9, 4 6, 5 7, 3 4, 5 6, 7 8
        ),
        _ => compare!(vectors:
            0 1, 2 3, 0 2, 1 3, 4 5, 6 7, 4 6, 5 7, 0 4, 1 5, 2 6, 3 7,
            8 9, 10 11, 8 10, 9 11, 12 13, 14 15, 12 14, 13 15, 8 12, 9 13, 10 14, 11 15,
            0 8, 7 15, 1 9, 2 10, 3 11, 4 12, 5 13, 6 14,
            5 10, 6 9, 3 12, 13 14, 7 11, 1 2, 4 8,
            1 4, 7 13, 2 8, 11 14, 5 6, 9 10,
            2 4, 11 13, 3 8, 7 12, 6 8, 10 12, 3 5, 7 9,
            3 4, 5 6, 7 8, 9 10, 11 12, 6 7, 8 9
        ),
    }
}

/// Loads the first `WIDTH` wires in `wire_indices`, applies `compare` to them and stores them, one vector of
/// each at a time.
#[inline(always)]
fn apply_step<S: Simd, V: SimdBase<S>, const WIDTH: usize>(
    simd: S,
    wires: &mut [V::Element],
    wire_indices: &[u32; 16],
    compare: impl Fn(&mut [V; WIDTH]),
) {
    let wire_len = WIRE_VECTORS * V::LEN;
    let mut starts = [0; WIDTH];
    for i in 0..WIDTH {
        starts[i] = wire_indices[i] as usize * wire_len;
        assert!(starts[i] + wire_len <= wires.len());
    }
    for part in 0..WIRE_VECTORS {
        let mut vectors = [V::from_slice(simd, &wires[..V::LEN]); WIDTH];
        for i in 0..WIDTH {
            vectors[i] =
                V::from_slice(simd, &wires[starts[i]..starts[i] + wire_len][part * V::LEN..][..V::LEN]);
        }
        compare(&mut vectors);
        for i in 0..WIDTH {
            vectors[i].store_slice(&mut wires[starts[i]..starts[i] + wire_len][part * V::LEN..][..V::LEN]);
        }
    }
}

#[test]
fn network_sorts_and_partitions_at_every_size() {
    use fearless_simd::{Level, dispatch, i32x4};

    let mut state = 1u32;
    let mut random = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 20) as i32
    };
    for n in (1..=140).chain([255, 256, 257, 513, 1000, 4100]) {
        for class_count in [n, 3] {
            let class = |rank| rank * class_count / n;
            let input: Vec<[i32; 4 * WIRE_VECTORS]> =
                (0..n).map(|_| std::array::from_fn(|_| random())).collect();
            let mut output = [&input[..], &[[i32::MAX; 4 * WIRE_VECTORS]]].concat();
            dispatch!(Level::new(), simd => {
                SortingNetwork::new(n, class).run::<_, i32x4<_>>(simd, output.as_flattened_mut(), &mut || ())
            });
            for lane in 0..4 * WIRE_VECTORS {
                let mut expected: Vec<_> = input.iter().map(|wire| wire[lane]).collect();
                expected.sort_unstable();
                let mut actual: Vec<_> = (0..n).map(|rank| (class(rank), output[rank][lane])).collect();
                actual.sort_unstable();
                assert!(actual.iter().map(|pair| pair.1).eq(expected), "n = {n}");
            }
        }
    }
}
