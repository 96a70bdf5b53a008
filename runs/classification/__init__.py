"""Classification sets as logged bandit feedback (Kallus and Uehara 2019, appendix E.1)."""
