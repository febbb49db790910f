//! Stores through which the processes of a job find each other.
