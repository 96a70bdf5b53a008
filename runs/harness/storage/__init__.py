"""The store of replications, and the fingerprints of what produced them."""
