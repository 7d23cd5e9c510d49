//! A 3 × 3 convolution with a stride and a padding of 1, for inference on one image with its channels last.
//!
//! This is F(4 × 4, 3 × 3) of Lavin and Gray, "Fast algorithms for convolutional neural networks", 2016.
//! A tile of 4 × 4 outputs takes one product for each of 36 points, where the direct method takes 144.

use fearless_simd::{Simd, SimdBase, SimdFloat, f32x16};

use super::allocation::{AlignedBuffer, collect_vector};
use super::matrix_product::Product;
use super::vectors::{load_partial, store_partial};
use super::{Operator, Tensor, create_shape_error};
use crate::simd::{LANES, vectorized};
use crate::{Result, parallel};

const TILE_SIZE: usize = 4;
const PATCH_SIZE: usize = 6;
const POINT_COUNT: usize = PATCH_SIZE * PATCH_SIZE;
/// The number of tiles that are transformed at once, so that they stay in the L2 cache.
const MAX_BLOCK_TILES: usize = 30;

/// (image [1, rows, columns, C], transformed weights [36, M / 16, C, 16], bias [M]) → [1, rows, columns, M]
pub(super) struct Winograd {
    pub thread_count: usize,
}

/// Applies Bᵀ to a row or a column of a patch.
#[inline(always)]
fn transform_input<S: Simd>(x: [f32x16<S>; PATCH_SIZE]) -> [f32x16<S>; PATCH_SIZE] {
    let (even_1, odd_1) = (x[2].mul_add(-4.0, x[4]), x[1].mul_add(-4.0, x[3]));
    let (even_2, odd_2) = (x[4] - x[2], x[3] - x[1]);
    [
        x[0].mul_add(4.0, x[2].mul_add(-5.0, x[4])),
        even_1 + odd_1,
        even_1 - odd_1,
        odd_2.mul_add(2.0, even_2),
        odd_2.mul_add(-2.0, even_2),
        x[1].mul_add(4.0, x[3].mul_add(-5.0, x[5])),
    ]
}

/// Applies Aᵀ to a row or a column of products.
#[inline(always)]
fn transform_output<S: Simd>(x: [f32x16<S>; PATCH_SIZE]) -> [f32x16<S>; TILE_SIZE] {
    let (even_1, odd_1) = (x[1] + x[2], x[1] - x[2]);
    let (even_2, odd_2) = (x[3] + x[4], x[3] - x[4]);
    [
        x[0] + even_1 + even_2,
        odd_2.mul_add(2.0, odd_1),
        even_2.mul_add(4.0, even_1),
        odd_2.mul_add(8.0, odd_1) + x[5],
    ]
}

/// Writes the points [36, channels] of the patch whose first output is at (`top`, `left`) of `image`.
#[inline(always)]
fn transform_patch<S: Simd>(simd: S, image: &Tensor, (top, left): (usize, usize), points: &mut [f32]) {
    let &[_, row_count, column_count, channel_count] = image.shape else { unreachable!("the rank is 4") };
    let zero = f32x16::splat(simd, 0.0);
    for channel in (0..channel_count).step_by(LANES) {
        let mut columns = [[zero; PATCH_SIZE]; PATCH_SIZE];
        for i in 0..PATCH_SIZE {
            let mut values = [zero; PATCH_SIZE];
            for (j, value) in values.iter_mut().enumerate() {
                // An index in the leading padding wraps around, and so is out of range too.
                let (row, column) = ((top + i).wrapping_sub(1), (left + j).wrapping_sub(1));
                if row < row_count && column < column_count {
                    let start = (row * column_count + column) * channel_count + channel;
                    *value = load_partial(simd, &image.values[start..][..LANES]);
                }
            }
            for (column, value) in columns.iter_mut().zip(transform_input(values)) {
                column[i] = value;
            }
        }
        for (j, column) in columns.into_iter().enumerate() {
            for (i, value) in transform_input(column).into_iter().enumerate() {
                store_partial(&mut points[(i * PATCH_SIZE + j) * channel_count + channel..][..LANES], value);
            }
        }
    }
}

/// Writes the tile of `products` [36, filters] at column `left` of `output`, which has its up to four rows.
#[inline(always)]
fn restore_tile<S: Simd>(
    simd: S,
    products: &[f32],
    bias: &[f32],
    (left, column_count): (usize, usize),
    output: &mut [f32],
) {
    let filter_count = bias.len();
    let zero = f32x16::splat(simd, 0.0);
    for filter in (0..filter_count).step_by(LANES) {
        let mut rows = [[zero; PATCH_SIZE]; TILE_SIZE];
        for j in 0..PATCH_SIZE {
            let mut values = [zero; PATCH_SIZE];
            for (i, value) in values.iter_mut().enumerate() {
                *value =
                    load_partial(simd, &products[(i * PATCH_SIZE + j) * filter_count + filter..][..LANES]);
            }
            for (row, value) in rows.iter_mut().zip(transform_output(values)) {
                row[j] = value;
            }
        }
        let bias = load_partial(simd, &bias[filter..][..LANES]);
        for (row, targets) in rows.into_iter().zip(output.chunks_mut(column_count * filter_count)) {
            for (column, value) in (left..column_count).zip(transform_output(row)) {
                store_partial(&mut targets[column * filter_count + filter..][..LANES], value + bias);
            }
        }
    }
}

/// Computes `output`, which is the rows of the result from `first_row` on.
#[inline(always)]
fn convolve_rows<S: Simd>(simd: S, inputs: &[Tensor], first_row: usize, output: &mut [f32]) -> Result<()> {
    let [image, weights, bias] = inputs else { unreachable!("there are three inputs") };
    let (column_count, channel_count, filter_count) = (image.shape[2], image.shape[3], bias.values.len());
    let row_len = column_count * filter_count;
    let tiles_per_row = column_count.div_ceil(TILE_SIZE);
    let tile_count = output.len().div_ceil(TILE_SIZE * row_len) * tiles_per_row;
    let block_tiles = tile_count.div_ceil(tile_count.div_ceil(MAX_BLOCK_TILES));
    let (points_len, products_len) = (POINT_COUNT * channel_count, POINT_COUNT * filter_count);
    let mut points = AlignedBuffer::create_zeros(&[block_tiles, points_len])?;
    let mut products = AlignedBuffer::create_zeros(&[block_tiles, products_len])?;
    let offsets = (0..block_tiles).map(|tile| (tile * points_len, tile * products_len));
    let mut product = Product::create_packed(collect_vector(offsets)?, channel_count, filter_count);
    let locate_tile = |tile: usize| (tile / tiles_per_row * TILE_SIZE, tile % tiles_per_row * TILE_SIZE);

    for first_tile in (0..tile_count).step_by(block_tiles) {
        let tiles = first_tile..tile_count.min(first_tile + block_tiles);
        product.row_offsets.truncate(tiles.len());
        for (tile, points) in tiles.clone().zip(points.chunks_mut(points_len)) {
            let (top, left) = locate_tile(tile);
            transform_patch(simd, image, (first_row + top, left), points);
        }
        for (point, weights) in weights.values.chunks(channel_count * filter_count).enumerate() {
            let result = &mut products[point * filter_count..];
            product.multiply_packed(&points[point * channel_count..], weights, result);
        }
        for (tile, products) in tiles.zip(products.chunks(products_len)) {
            let (top, left) = locate_tile(tile);
            restore_tile(simd, products, bias.values, (left, column_count), &mut output[top * row_len..]);
        }
    }
    Ok(())
}

impl Operator for Winograd {
    fn count_inputs(&self) -> usize {
        3
    }

    fn compute_output_shapes(&self, inputs: &[Tensor]) -> Result<Vec<Vec<usize>>> {
        if let [image, weights, bias] = inputs
            && let &[1, row_count @ (1..), column_count @ (1..), channel_count @ (1..)] = image.shape
            && let &[filter_count @ (1..)] = bias.shape
            && channel_count % LANES == 0
            && filter_count % LANES == 0
            && weights.shape == [POINT_COUNT, filter_count / LANES, channel_count, LANES]
        {
            return Ok(vec![vec![1, row_count, column_count, filter_count]]);
        }
        Err(create_shape_error(inputs))
    }

    fn run(&self, inputs: &[Tensor], mut outputs: Vec<&mut [f32]>) -> Result<()> {
        self.compute_output_shapes(inputs)?;
        let output = outputs.remove(0);
        let row_count = inputs[0].shape[1];
        let rows_per_job = row_count.div_ceil(self.thread_count).next_multiple_of(TILE_SIZE);
        let workload = output.len().saturating_mul(inputs[0].shape[3]) / 2;
        let jobs = output.chunks_mut(output.len() / row_count * rows_per_job).enumerate();
        parallel::map(
            workload,
            jobs,
            |(index, output)| vectorized!(simd => convolve_rows(simd, inputs, index * rows_per_job, output)),
        )?;
        Ok(())
    }
}
