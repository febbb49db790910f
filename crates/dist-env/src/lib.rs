//! Reads what a launcher told this process: its rank, its world and how to meet.
