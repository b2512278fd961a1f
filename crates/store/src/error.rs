//! The errors that callers distinguish from other failures.

use std::io::{self, ErrorKind};

/// Writing would destroy a file that mcctl did not write, or that the user has modified.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct OutputConflict(pub(crate) String);

/// Whether `error` was caused by a full disk or an exceeded quota.
pub fn is_storage_full(error: &anyhow::Error) -> bool {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
}
