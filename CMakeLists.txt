cmake_minimum_required(VERSION 3.20)
project(torch_ethosu LANGUAGES CXX)
