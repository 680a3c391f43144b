use crate::harness::*;

cases! {}
