//! Length-limited canonical Huffman codes, written least significant bit first.

use crate::{Error, Result};

/// Returns the code length of each symbol, or zero where its count is zero. The lengths are optimal among
/// prefix codes of at most `max_bits` bits: this is the package-merge algorithm (Larmore and Hirschberg,
/// 1990).
pub fn compute_lengths<const N: usize>(counts: &[u32; N], max_bits: usize) -> [u8; N] {
    let mut leaves: Vec<_> = (0..N)
        .filter(|&symbol| counts[symbol] > 0)
        .map(|symbol| (u64::from(counts[symbol]), symbol))
        .collect();
    leaves.sort_unstable();
    // Each level holds the leaves and the packages (pairs) of the previous level, as (weight, is a package).
    let mut levels: Vec<Vec<(u64, bool)>> = vec![Vec::new()];
    for level in 0..max_bits {
        let packages = levels[level].chunks_exact(2).map(|pair| (pair[0].0 + pair[1].0, true));
        let mut items: Vec<_> = leaves.iter().map(|leaf| (leaf.0, false)).chain(packages).collect();
        items.sort();
        levels.push(items);
    }
    let mut lengths = [0; N];
    let mut selected_count = (2 * leaves.len()).saturating_sub(2).max(leaves.len());
    for items in levels.iter().rev() {
        let package_count = items[..selected_count].iter().filter(|item| item.1).count();
        leaves[..selected_count - package_count].iter().for_each(|leaf| lengths[leaf.1] += 1);
        selected_count = 2 * package_count;
    }
    lengths
}

/// Returns the canonical code of each (symbol, length) pair in `symbols`, in the same order. Fails if no
/// prefix code of at most `max_bits` bits has these lengths.
pub fn assign_codes(symbols: &[(usize, u8)], max_bits: usize) -> Result<Vec<u16>> {
    let invalid_table = || Error::Corrupted("a code table is not a valid prefix code");
    let mut counts = [0u32; 16];
    for &(_, length) in symbols {
        *counts[..=max_bits].get_mut(usize::from(length)).ok_or_else(invalid_table)? += 1;
    }
    let mut next_codes = [0; 16];
    for length in 2..=max_bits {
        next_codes[length] = (next_codes[length - 1] + counts[length - 1]) << 1;
    }
    if next_codes[max_bits] + counts[max_bits] > 1 << max_bits {
        return Err(invalid_table());
    }
    let take_code = |&(_, length): &(usize, u8)| {
        let code = next_codes[usize::from(length)] as u16;
        next_codes[usize::from(length)] += 1;
        code.reverse_bits() >> (16 - length)
    };
    Ok(symbols.iter().map(take_code).collect())
}
