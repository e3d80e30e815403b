#include "plan/lanes.h"

#include <bit>

namespace sdc {

LaneShift lane_shift(Tiles tiles, int down, int right) {
  LaneShift shift{};
  for (int lane = 0; lane < tiles.images_per_block() * tiles.per_image(); ++lane) {
    const int y = tiles.y(lane) + down;
    const int x = tiles.x(lane) + right;
    if (y < 0 || y >= tiles.down || x < 0 || x >= tiles.across)
      continue;
    shift.from[lane] = tiles.lane(tiles.image(lane), y, x);
    shift.lanes |= 1 << lane;
  }
  return shift;
}

Neighbours neighbours_of(Tiles tiles) {
  return {.same = lane_shift(tiles, 0, 0),
          .up = lane_shift(tiles, -1, 0),
          .down = lane_shift(tiles, 1, 0),
          .left = lane_shift(tiles, 0, -1),
          .right = lane_shift(tiles, 0, 1)};
}

ImageLanes image_lanes_of(Tiles tiles) {
  const Tiles in_a_row{.down = 1, .across = tiles.per_image()};
  ImageLanes images{};
  for (int lane = 0; lane < kLanes; ++lane)
    images.first[lane] = lane - in_a_row.x(lane);
  for (int image = 0; image < tiles.images_per_block(); ++image)
    images.firsts |= 1 << tiles.lane(image, 0, 0);
  for (int reach = 1; reach < in_a_row.across; reach *= 2)
    images.folds.push_back(lane_shift(in_a_row, 0, reach));
  return images;
}

LiveLanes::LiveLanes(const Graph& graph, const Grid& grid, int images) {
  const Tiles& tiles = graph.tiles;
  std::vector<uint16_t> rows(grid.tile_height);
  std::vector<uint16_t> columns(grid.tile_width);
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int y = 0; y < grid.tile_height; ++y)
      rows[y] |= (tiles.y(lane) * grid.tile_height + y < grid.height) << lane;
    for (int x = 0; x < grid.tile_width; ++x)
      columns[x] |= (tiles.x(lane) * grid.tile_width + x < grid.width) << lane;
  }
  const int per_block = tiles.images_per_block();
  for (int block = 0; block < graph.blocks(); ++block) {
    const int used = std::clamp(images - block * per_block, 0, per_block) * tiles.per_image();
    for (uint16_t row : rows) {
      for (uint16_t column : columns)
        lanes.push_back(row & column & ((1 << used) - 1));
    }
  }
  for (uint16_t bits : lanes)
    before.push_back(before.back() + std::popcount(bits));
  all = before.back() == int64_t(lanes.size()) * kLanes;
}

}  // namespace sdc
