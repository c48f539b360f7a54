"""What a cluster would do with a model, from simulated runs that compute no gradients."""
