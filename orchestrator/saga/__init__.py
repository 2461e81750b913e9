"""This package has the classes with which users declare sagas, and compiles a saga into a plan and
its code.
"""
