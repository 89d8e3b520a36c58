"""Turns a state into trees and tensors, and plans its restore."""
