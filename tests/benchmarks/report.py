class Report:
    """Prints figures, and remembers the targets that were missed."""

    def __init__(self):
        self.missed = []
        self._heading = ""

    def heading(self, text):
        self._heading = text
        print(f"\n{text}", flush=True)

    def figure(self, name, value):
        print(f"  {name:<52}{value}", flush=True)

    def target(self, name, value, goal, met):
        self.figure(name, f"{value:<26}  {'met' if met else 'MISSED'}: {goal}")
        if not met:
            self.missed.append(f"{self._heading}: {name}")
