"""hotlap's own kernel model: small networks that learn the order of configurations within a shape."""
