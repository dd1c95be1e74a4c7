"""Models that are loaded when a request names them, and leave when they are idle.

routes -> OnDemandModels -> Directory (what there is)
                         -> Residency (who is in memory, and who waits) -> BudgetedLoader
"""
