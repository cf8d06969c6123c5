"""Carries out the schedule: gathering, launching, polling and scattering each batch."""
