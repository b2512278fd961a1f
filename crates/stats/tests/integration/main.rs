//! The integration tests, in one binary so that an edit needs only one link step.

mod estimators;
mod factor;
mod large_populations;
mod rng;
