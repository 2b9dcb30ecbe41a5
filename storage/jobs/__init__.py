"""The journal and the lease of a resumable job."""
