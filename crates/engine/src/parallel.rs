//! A deterministic parallel map-reduce over stimuli.

use anyhow::Result;
use mcctl_task_memory::batching::BatchPlan;
use rayon::prelude::*;

/// Applies `map_group` to groups of `stimuli` in parallel and passes the results to `merge_result` in order. The
/// grouping is independent of the thread count, so results are bit-identical for any thread count.
pub fn map_reduce_ordered<S: Sync, T: Send>(
    stimuli: &[S],
    batch_plan: BatchPlan,
    map_group: impl Fn(&[S]) -> Result<T> + Sync,
    mut merge_result: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    // Processing one chunk at a time bounds the number of unmerged results.
    for chunk in stimuli
        .chunks(batch_plan.group_size * batch_plan.get_groups_per_thread() * rayon::current_num_threads())
    {
        // `par_bridge` never starts a second group on a thread that is blocked inside one, which bounds
        // memory.
        let groups = chunk.chunks(batch_plan.group_size).enumerate().par_bridge();
        let mut results: Vec<_> =
            groups.map(|(index, group)| Ok((index, map_group(group)?))).collect::<Result<_>>()?;
        results.sort_unstable_by_key(|(index, _)| *index);
        results.into_iter().try_for_each(|(_, result)| merge_result(result))?;
    }
    Ok(())
}
