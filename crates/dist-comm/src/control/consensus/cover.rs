//! Chooses the ranks to leave out so that no two in conflict remain: a minimum vertex cover.

use std::collections::{BTreeMap, BTreeSet};

/// The search is exact among so many ranks in conflict. While there are more, the one with the most
/// conflicts is left out.
const EXACT: usize = 24;

/// Of two choices that leave out as many ranks, it takes the one that keeps the lowest.
pub(super) fn smallest(conflicts: impl Iterator<Item = (usize, usize)>) -> Vec<usize> {
    let mut graph = BTreeMap::<usize, BTreeSet<usize>>::new();
    for (one, other) in conflicts {
        graph.entry(one).or_default().insert(other);
        graph.entry(other).or_default().insert(one);
    }
    let mut cover = Vec::new();
    while graph.len() > EXACT
        && let Some((&worst, _)) = graph.iter().max_by_key(|(_, others)| others.len())
    {
        cover.push(worst);
        graph.retain(|&rank, others| {
            others.remove(&worst);
            rank != worst && !others.is_empty()
        });
    }
    let ranks = Vec::from_iter(graph.keys().copied());
    let mask = |others: &BTreeSet<usize>| {
        (0..ranks.len()).filter(|&bit| others.contains(&ranks[bit])).map(|bit| 1 << bit).sum()
    };
    let kept = most_kept(&Vec::from_iter(graph.values().map(mask)), (1 << ranks.len()) - 1);
    cover.extend((0..ranks.len()).filter(|bit| kept >> bit & 1 == 0).map(|bit| ranks[bit]));
    cover
}

/// The largest subset of `candidates` that has no conflict. All sets are bit masks.
fn most_kept(conflicts: &[u32], candidates: u32) -> u32 {
    let Some(others) = conflicts.get(candidates.trailing_zeros() as usize) else { return 0 };
    let rest = candidates & (candidates - 1);
    let with_lowest = (candidates ^ rest) | most_kept(conflicts, rest & !others);
    // With at most one conflict, keeping the lowest costs no more than it gains.
    let without = if (rest & others).count_ones() > 1 { most_kept(conflicts, rest) } else { 0 };
    if without.count_ones() > with_lowest.count_ones() { without } else { with_lowest }
}

#[cfg(test)]
mod tests {
    use super::smallest;

    #[test]
    fn it_is_as_small_as_any_on_every_graph_of_five() {
        let pairs = Vec::from_iter((0..5).flat_map(|one| (0..one).map(move |other| (one, other))));
        for graph in 0..1u32 << pairs.len() {
            let edges =
                || (0..pairs.len()).filter(|bit| graph >> bit & 1 == 1).map(|bit| pairs[bit]);
            let covers =
                |set: &u32| edges().all(|(one, other)| (set >> one | set >> other) & 1 == 1);
            let found: u32 = smallest(edges()).iter().map(|rank| 1 << rank).sum();
            assert!(covers(&found), "graph {graph}");
            assert_eq!((0..32).filter(covers).map(u32::count_ones).min(), Some(found.count_ones()));
        }
    }

    #[test]
    fn the_lower_end_of_a_pair_stays_and_so_does_the_larger_side() {
        assert_eq!(smallest([(2, 0)].into_iter()), [2]);
        let mut cover = smallest((0..40).flat_map(|one| (40..100).map(move |other| (one, other))));
        cover.sort_unstable();
        assert!(cover.into_iter().eq(0..40));
    }
}
