"""The papers' equations as they read: one caption at a time, in float64, with nothing hoisted."""

import torch
from torch.nn import functional


def lstm(weight, bias, x, state):
    entry, forget, output, new = (weight @ torch.cat([x, state[0]]) + bias).chunk(4)
    cell = forget.sigmoid() * state[1] + entry.sigmoid() * new.tanh()
    return output.sigmoid() * cell.tanh(), cell


def additive(attention, values, hidden):
    if not len(values):
        return values.sum(0)
    return attention.score((attention.key(values) + attention.query(hidden)).tanh())[:, 0].softmax(0) @ values


def prepared(model, features):
    if not model.config.normalise_features:
        return features
    roots = features.sign() * features.abs().sqrt()
    return 16 * functional.normalize(roots - roots.mean(-1, keepdim=True), dim=-1)


def regions_of(model, image):
    parts = ("regions", "grid_at_boxes") if model.config.add_grid else ("regions",)
    return torch.cat([prepared(model, image[part]) for part in parts], 1)


def top_down(model, image, tokens):
    config, name = model.config, model.config.name
    zero = (torch.zeros(config.hidden).double(),) * 2
    regions = regions_of(model, image)[image["region_mask"]]
    if config.project_regions:
        regions = model.project_regions(regions)
    if config.rectify_regions:
        regions = regions.relu()
    mean = regions.sum(0) / max(1, len(regions))
    whole_image = mean
    if name in ("cfg", "cfg-a"):
        state, concepts = zero, torch.zeros(0, config.hidden).double()
        for concept in image["concepts"][image["concepts"] >= 0]:
            state = lstm(model.concept_gates.weight, model.concept_gates.bias, model.embedding(concept), state)
            concepts = torch.cat([concepts, state[0][None]])
        whole_image = torch.cat([mean, concepts.sum(0) / max(1, len(concepts))])
    first_weight = torch.cat([model.gates_of_image.weight, model.gates_of_word.weight, model.gates_of_state.weight], 1)
    attender = speaker = zero
    for token in tokens:
        word = model.embedding(token)
        attender = lstm(first_weight, model.gates_of_image.bias, torch.cat([whole_image, word, speaker[0]]), attender)
        visual = additive(model.region_attention, regions, attender[0])
        if name != "updown":
            visual = additive(model.composition_attention, torch.stack([visual, mean]), attender[0])
        inputs = [visual, attender[0]]
        if name == "cfg-e":
            inputs.append((visual * model.word_guidance(token)).tanh())
        if name in ("cfg", "cfg-a"):
            concept = additive(model.concept_attention, concepts, attender[0])
            of_concept, of_word = model.concept_context(concept), model.word_context(word).tanh()
            context = of_concept + of_word
            if name == "cfg":
                gate = (model.fusion_of_concept(concept) + model.fusion_of_word(word)).sigmoid()
                context = gate * of_concept + (1 - gate) * of_word
            inputs.append((visual * model.context_guidance(context)).tanh())
        weight, recurrent = model.language_gates.weight, len(visual) + config.hidden
        state_last = [
            weight[:, :recurrent],
            weight[:, recurrent + config.hidden :],
            weight[:, recurrent:][:, : config.hidden],
        ]
        speaker = lstm(torch.cat(state_last, 1), model.language_gates.bias, torch.cat(inputs), speaker)
        yield model.output(speaker[0])


def cosine_weights(model, keys, query):
    cosines = functional.cosine_similarity(keys, query[None], dim=1)
    if model.config.cosine_sharpness:
        return (cosines * model.config.cosine_sharpness).softmax(0)
    return (cosines.clamp(min=0) + 1e-6) / (cosines.clamp(min=0) + 1e-6).sum()


def sda(model, image, tokens):
    first = second = (torch.zeros(model.config.hidden).double(),) * 2
    grid = prepared(model, image["grid"])
    for token in tokens:
        x = model.project_global(prepared(model, image["global"])) + model.embedding(token)
        first = lstm(
            torch.cat([model.first_of_input.weight, model.first_of_state.weight], 1), model.first_bias, x, first
        )
        x = model.project_hidden(first[0])
        if model.config.name != "sda-g":
            attended = cosine_weights(model, model.grid_key(grid), model.grid_query(first[0])) @ grid
            if model.config.name == "sda":
                labels = model.widen_label(model.label_embedding(image["labels"]))
                objects = torch.cat([regions_of(model, image), labels])[image["region_mask"].repeat(2)]
                attended = cosine_weights(model, model.object_key(objects), model.grid_key(attended)) @ objects
            x = x + model.project_attended(attended)
        weight = torch.cat([model.second_of_input.weight, model.second_of_state.weight], 1)
        second = lstm(weight, model.second_of_input.bias, x, second)
        yield model.output(second[0])


def transformer(model, image, tokens):
    """With torch's own attention, and no cache."""
    config, projections = model.config, model.image.projections

    def normed(x):
        return functional.layer_norm(x, [config.width])

    def attend(*inputs, is_causal=False):
        by_head = (each.unflatten(1, (config.heads, -1)).transpose(0, 1) for each in inputs)
        return functional.scaled_dot_product_attention(*by_head, is_causal=is_causal).transpose(0, 1).flatten(1)

    grid = image["grid"].view(3, 3, -1)
    if config.grid_side == 2:
        grid = torch.stack([grid[y : y + 2, x : x + 2].mean((0, 1)) for y in (0, 1) for x in (0, 1)])
    vectors = {"global": image["global"][None], "grid": grid.flatten(0, -2)}
    vectors["regions"] = image["regions"][image["region_mask"]]
    seen = torch.cat([each.linear((vectors[kind] - each.mean) / each.spread) for kind, each in projections.items()])
    if "global" not in config.sources:
        seen = torch.cat([seen.sum(0, keepdim=True) / max(len(seen), 1), seen])
    angles = torch.arange(len(tokens))[:, None] / 100 ** (torch.arange(0, config.width, 2).double() / config.width)
    x = model.output.weight[tokens] * config.width**0.5 + torch.cat([angles.sin(), angles.cos()], 1) / 2 + seen[0]
    for layer in model.layers:
        of_words = layer.word_queries_keys_values(normed(x)).unflatten(1, (config.heads, 3, -1))
        x = x + layer.from_words(attend(*of_words.permute(2, 0, 1, 3).flatten(2), is_causal=True))
        keys, values = layer.image_keys(normed(seen)), layer.image_values(normed(seen))
        x = x + layer.from_image(attend(layer.image_queries(normed(x)), keys, values))
        x = x + layer.narrow(functional.silu(layer.widen(normed(x))))
    return model.output(normed(x))


def literal_logits(model, features, index, targets):
    """For one caption of image `index`: the logits before each of its tokens."""
    image = {name: tensor[index] for name, tensor in features.items()}
    previous = torch.tensor([1, *targets[:-1]])
    family = {"sda": sda, "transformer": transformer}.get(model.config.name.split("-")[0], top_down)
    return torch.stack(list(family(model, image, previous)))
