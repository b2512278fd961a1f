//! The integration tests that link OpenBLAS.

mod decoders;
mod lapack_reference;
#[path = "../../../stats/tests/integration/rng.rs"]
mod rng;
