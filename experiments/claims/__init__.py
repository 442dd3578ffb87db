"""The papers' claims, each judged from the tables that the experiments write."""
