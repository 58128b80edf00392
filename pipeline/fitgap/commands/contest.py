from fitgap.commands.scoring import HeldOutScorer


class Contest(HeldOutScorer):  # SHIM commands.contest.Contest -> commands.scoring.HeldOutScorer
    test = property(lambda self: self.test_rows)  # SHIM test -> test_rows
