"""The two servers. Each translates its protocol, and `Service` does the rest."""
